// What the kernels for many queries share. A query is one head of one token. A block owns QUERIES
// of them that have the same sequence and kv head, token after token, and one of `splits`
// stretches of their keys, which it walks KEYS at a time through shared memory.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/workgroup.cu"
#include "include/fault.cu"
#include "include/quads.cu" ALIGNED=HEAD_DIM % 4 == VALUE_DIM % 4 == 0
#include "include/octet.cu"
#include "include/sequences.cu"
#include "include/soft_cap.cu"

#buffer const float* q
#buffer float* out
#if MASK
#buffer const ${"float" if MASK == "f32" else "u32"}* mask
#buffer const u32* mask_starts
#endif

constexpr u32 QUERIES = ${QUERIES}, KEYS = ${KEYS};
// A shorter stretch is not worth its merging.
constexpr u32 LEAST_SPAN = 128;

struct Range {
    u32 begin, end;

    __device__ bool has(u32 key) const { return key >= begin && key < end; }
    __device__ bool covers(Range keys) const { return begin <= keys.begin && keys.end <= end; }
    __device__ bool overlaps(Range keys) const { return begin < keys.end && keys.begin < end; }
};

template <u32 SIZE>
__device__ Octet load_octet(const float* x, u32 head, u32 octet) {
    const float* at = x + head * SIZE + 8 * octet;
    const u32 left = SIZE - 8 * octet;
    return {load_quad(at, left), SIZE % 8 == 0 || left > 4 ? load_quad(at + 4, left - 4) : float4{}};
}

// What a token sees whose own key is the one before `end`.
__device__ Range window_before(u32 end, u32 window) { return {end - min(end, window), end}; }

// Where keys and values come from, and which of them a token sees.
#if CACHE
#include "include/cache.cu" STORES=False
#buffer const int* starts

struct Source {
    Cache cache;
    Sequences sequences;
    u32 start_check, sees_span;

    __device__ Tile tile_at(u32 number, u32 sharing) const {
        sequences.check_start(number, cache.fault, start_check);
        return sequences.tile_at(number, sharing, QUERIES);
    }
    __device__ Range seen_by(Tile tile, u32 token, u32 window) const {
        const u32 row = tile.first_row + token;
        const Range seen = window_before(tile.sequence == sequences.count ? 0 : cache.position_of(row) + 1, window);
        if (!seen.end || !sees_span) return seen;
        return {min(seen.begin, cache.place_column(row, 1)), cache.place_column(row, 2) + 1};
    }
#for name in ("key", "value")
    __device__ Loaded ${name}(u32 sequence, u32 kv_head, u32 position, u32 octet) const {
        return cache.page_of(sequence, position, kv_head).${name}(position % PAGE, octet);
    }
#endfor
};
#define THE_SOURCE Source{THE_CACHE, {starts, sequences, rows}, start_check, sees_span}
#else
#buffer const float* k
#buffer const float* v

using Loaded = Octet;

struct Source {
    const float *k, *v;
    u32 kv_heads, queries, keys, causal;

    __device__ Tile tile_at(u32 number, u32 sharing) const {
        const u32 each = ceil_div(queries * sharing, QUERIES);
        return {number / each, number / each * queries, queries, number % each * QUERIES};
    }
    __device__ Range seen_by(Tile, u32 token, u32 window) const {
        return window_before(keys - min(causal * (queries - 1 - token), keys), window);
    }
#for name in ("key", "value")
    __device__ Loaded ${name}(u32 sequence, u32 kv_head, u32 position, u32 octet) const {
        return load_octet<${HEAD_DIM if name == "key" else VALUE_DIM}>(${name[0]}, (sequence * keys + position) * kv_heads + kv_head, octet);
    }
#endfor
};
#define THE_SOURCE Source{k, v, kv_heads, queries, keys, causal}
#endif

// `row_head` counts the heads of all rows.
struct Query { u32 token, head, row_head; };

struct Block {
    Source source;
    u32 kv_heads, sharing, window, splits, split, kv_head;
    Tile tile;

    // Late queries see the most keys, so their blocks start first.
    __device__ Block(Source source, u32 kv_heads, u32 sharing, u32 first_kv_head, u32 launch_kv_heads, u32 window, u32 splits)
        : source(source), kv_heads(kv_heads), sharing(sharing), window(window), splits(splits), split(blockIdx.x % splits),
          kv_head(first_kv_head + blockIdx.x / splits % launch_kv_heads),
          tile(source.tile_at((gridDim.x - 1 - blockIdx.x) / splits / launch_kv_heads, sharing)) {}

    // How many queries it has. Those past them repeat the last.
    __device__ u32 count() const { return min(max(tile.rows * sharing, tile.first) - tile.first, QUERIES); }

    __device__ Query query(u32 number) const {
        const u32 item = min(tile.first + number, tile.rows * sharing - 1);
        const u32 token = item / sharing, head = kv_head * sharing + item % sharing;
        return {token, head, (tile.first_row + token) * kv_heads * sharing + head};
    }

    __device__ Range seen_by(u32 number) const { return source.seen_by(tile, query(number).token, window); }

    // The keys of its stretch that some query sees. The whole warp calls it.
    __device__ Range stretch() const {
        Range wanted = {~0u, 0};
        for (u32 number = threadIdx.x % WARP; number < count(); number += WARP) {
            const Range seen = seen_by(number);
            if (seen.end) wanted = {min(wanted.begin, seen.begin), max(wanted.end, seen.end)};
        }
        #pragma unroll
        for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
            wanted = {min(wanted.begin, __shfl_xor_sync(WHOLE_WARP, wanted.begin, distance)),
                      max(wanted.end, __shfl_xor_sync(WHOLE_WARP, wanted.end, distance))};
        }
        const u32 oldest = min(wanted.begin, wanted.end) / KEYS * KEYS;
        const u32 span = max(ceil_div(wanted.end - oldest, splits * KEYS) * KEYS, LEAST_SPAN);
        const u32 begin = oldest + split * span;
        return {max(begin, min(wanted.begin, wanted.end)), min(begin + span, wanted.end)};
    }

    // Where a query's head goes, or null if nothing will read it. `is_first` writes its stats.
    __device__ float* finish(u32 number, float* out, u32 result_size, float2 stats, bool is_first) const {
        if (number >= count()) return nullptr;
        float* result = out + (query(number).row_head * splits + split) * result_size;
        if (result_size == VALUE_DIM) return result;
        if (is_first) store_quad(result + VALUE_DIM, 2, {stats.x, stats.y});
        return stats.y != 0 ? result : nullptr;
    }
};
#define THIS_BLOCK Block(THE_SOURCE, kv_heads, sharing, first_kv_head, launch_kv_heads, window, splits)

// The octets of ROWS rows that a thread carries to shared memory. Adjacent threads take adjacent
// octets of a row or, if BY_OCTET, the same octet of adjacent rows.
template <class Item, u32 ROWS, bool BY_OCTET = false>
struct Staged {
    static constexpr u32 COUNT = ceil_div(ROWS * OCTETS, THREADS);
    Item items[COUNT];

    template <class Visit>
    __device__ void for_each(Visit visit) {
        #pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            const u32 item = i * THREADS + threadIdx.x;
            if (ROWS * OCTETS % THREADS && item >= ROWS * OCTETS) break;
            visit(items[i], BY_OCTET ? item % ROWS : item / OCTETS, BY_OCTET ? item / ROWS : item % OCTETS);
        }
    }

    // Rows outside `range` become zeros: what a recycled page holds there must not reach a sum.
    template <class Load>
    __device__ void load(u32 first, Range range, Load load) {
        for_each([&](Item& item, u32 row, u32 octet) { item = range.has(first + row) ? load(first + row, octet) : Item{}; });
    }
};
#for name, size, by_octet in (("key", HEAD_DIM, bool(CACHE)), ("value", VALUE_DIM, LATENT))

struct Staged${name.title()}s {
    Staged<Loaded, KEYS, ${int(by_octet)}> octets;

    __device__ void load(const Block& block, u32 first, Range range) {
        octets.load(first, range, [&](u32 key, u32 octet) {
#if size < HEAD_DIM
            if (8 * octet >= ${size}) return Loaded{};
#endif
            return block.source.${name}(block.tile.sequence, block.kv_head, key, octet);
        });
    }
};
#endfor
