// The queries of a workgroup of attention.wgsl, and which keys they see.

// The keys from the first up to the second, for a token whose own key is the one before `end`.
fn window_before(end: u32) -> vec2<u32> { return vec2(end - min(end, params.window), end); }

#if CACHE
#include "include/fault.wgsl"
#include "include/sequences.wgsl"
#include "include/cache.wgsl" STORES=False

fn query_tile(number: u32) -> Tile {
    check_start(number);
    return tile_at(number, params.sharing, QUERIES);
}

fn seen_by(tile: Tile, token: u32) -> vec2<u32> {
    let row = tile.first_row + token;
    var position = -1;
    if tile.sequence < params.sequences { position = position_of(row); }
    // With an early return, FXC would take the loop over the keys to differ between threads.
    var seen = window_before(u32(position + 1));
    if position >= 0 && params.sees_span != 0u {
        seen = vec2(min(seen.x, place_column(row, 1u)), place_column(row, 2u) + 1u);
    }
    return seen;
}
#else
// As in sequences.wgsl, for sequences of equal length.
struct Tile { sequence: u32, first_row: u32, rows: u32, first: u32 }

fn query_tile(number: u32) -> Tile {
    let each = ceil_div(params.queries * params.sharing, QUERIES);
    return Tile(number / each, number / each * params.queries, params.queries, number % each * QUERIES);
}

fn seen_by(tile: Tile, token: u32) -> vec2<u32> {
    return window_before(params.keys - min(params.causal * (params.queries - 1u - token), params.keys));
}
#endif

// A workgroup's keys. `begin` is a multiple of KEYS, and no query sees a key before `oldest`.
struct Stretch { sequence: u32, kv_head: u32, oldest: u32, begin: u32, end: u32 }

fn stretch_of(tile: Tile, count: u32, kv_head: u32, split: u32) -> Stretch {
    var oldest = 0xffffffffu;
    var end = 0u;
    for (var token = tile.first / params.sharing; token * params.sharing < tile.first + count; token++) {
        let seen = seen_by(tile, token);
        oldest = select(oldest, min(oldest, seen.x), seen.y > 0u);
        end = max(end, seen.y);
    }
    let origin = min(oldest, end) / KEYS * KEYS;
    let span = max(ceil_div(end - origin, params.splits * KEYS) * KEYS, LEAST_SPAN);
    let begin = origin + split * span;
    return Stretch(tile.sequence, kv_head, oldest, begin, min(begin + span, end));
}

#if MASK
// As bits, since a compiler may assume that no float is minus infinity.
var<storage, read> mask: array<u32>;
var<storage, read> mask_starts: array<u32>;
#endif

// A query: which head of q it is, the keys that it sees, and its row of the mask.
struct Query { head: u32, seen: vec2<u32>, mask_row: u32 }

fn query_at(tile: Tile, kv_head: u32, number: u32) -> Query {
    let item = min(tile.first + number, tile.rows * params.sharing - 1u);
    let token = item / params.sharing;
    let head = kv_head * params.sharing + item % params.sharing;
    var mask_row = 0u;
#if MASK
    mask_row = mask_starts[tile.sequence] + head * params.mask_head_step + token * params.mask_query_step;
#endif
    return Query((tile.first_row + token) * params.kv_heads * params.sharing + head, seen_by(tile, token), mask_row);
}

// A hidden key has the lowest score, and `visible` is false for it.
struct Masked { scores: Scores, visible: Flags }

fn masked(products: Scores, query: Query, first_key: u32) -> Masked {
    var keys: Words;
    #pragma unroll
    for (var i = 0u; i < WIDTH; i++) { keys[i] = first_key + i; }
    var visible = keys - query.seen.x < Words(query.seen.y - query.seen.x);
    var scores = capped(products);
#if MASK
    var entries: Words;
    #pragma unroll
    for (var i = 0u; i < WIDTH; i++) { entries[i] = mask[query.mask_row + min(keys[i], params.keys - 1u) * params.mask_key_step]; }
#endif
#if MASK == "f32"
    visible &= entries != Words(0xff800000u ^ unknown_zero);
    scores += bitcast<Scores>(select(Words(), entries, visible));
#elif MASK
    visible &= entries != Words();
#endif
    return Masked(select(Scores(LOWEST), scores, visible), visible);
}
