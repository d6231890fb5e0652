// Attention for rows that are each the next token of their own sequence: it rotates q, rotates and
// stores k and v if STORES, and attends. Positions come from memory, so one recording serves every
// step.
//
// A block owns HEADS query heads that share a kv head, and one of `splits` stretches of the
// context. Each warp takes every WARPS-th page, with an online softmax of its own and no barrier,
// while its next page is on the way to L2. Two lanes score a key, on alternate octets; then the
// lanes regroup into teams of one lane per octet, which sum the values. Either way a warp's load
// is adjacent bytes. The warps are merged at the end.
//
// The new token joins that merge from shared memory, since no block may wait for another's store.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/workgroup.cu"
#include "include/new_token.cu"
#include "include/soft_cap.cu"

constexpr u32 HEADS = ${HEADS}, WARPS = THREADS / WARP;
constexpr u32 TEAM = least(WARP, power_of_two_from(VALUE_OCTETS < 2 ? 2 : VALUE_OCTETS)), TEAMS = WARP / TEAM;
constexpr u32 MY_OCTETS = ceil_div(VALUE_OCTETS, TEAM), VALUE_QUADS = 2 * VALUE_OCTETS;
// Each half of a warp keeps the softmax of every other head, so a lane has one of each pair.
constexpr u32 PAIRS = ceil_div(HEADS, 2);
// Loads of the cache that a lane issues together. Several heads need those registers for their sums,
// and have enough arithmetic for each load to hide the next, which comes from L2.
constexpr u32 IN_FLIGHT = least(8, 128 / sizeof(Stored)) / (HEADS * MY_OCTETS > 1 ? 2 : 1);
// While one block of an SM starts or merges, another keeps loads in flight. Two blocks of eight
// warps have 128 registers a thread, and three of four have 168, which more than four heads need.
// Blocks are larger only where there are fewer than SMs.
constexpr u32 RESIDENT_BLOCKS = WARPS > 8 ? 1 : WARPS > 4 ? 2 : 3;

// Online softmaxes: `sums` and `weights` are relative to exp(peak). A weight counts a lane's slot.
struct Running {
    Octet sums[HEADS][MY_OCTETS] = {};
    float peaks[PAIRS], weights[PAIRS] = {};

    __device__ Running() {
        #pragma unroll
        for (float& peak : peaks) peak = LOWEST;
    }
};

// What the half that keeps head `h` has for a slot.
__device__ float of_head(const float (&values)[PAIRS], u32 h, u32 slot) {
    return __shfl_sync(WHOLE_WARP, values[h / 2], h % 2 * PAGE + slot);
}

__device__ void prefetch_page(Page page, u32 lane) {
    #pragma unroll
    for (u32 first = 0; first < PAGE_SIZE * sizeof(Stored); first += 32 * WARP) {
        const u32 byte = first + 32 * lane;
        if (byte < PAGE_SIZE * sizeof(Stored)) prefetch_to_l2(reinterpret_cast<const char*>(page.octets) + byte);
    }
}

// Calls `use(i, octet)` with each of COUNT results of `load(i)`, several of which are in flight.
template <u32 COUNT, class Load, class Use>
__device__ __forceinline__ void in_batches(Load load, Use use) {
    constexpr u32 BATCH = least(COUNT, IN_FLIGHT);
    #pragma unroll 1
    for (u32 first = 0; first < COUNT; first += BATCH) {
        Loaded loaded[BATCH];
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) loaded[i] = load(first + i);
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) use(first + i, widened(loaded[i]));
    }
}

// Adds `count` slots of a page, from `first`. What a recycled page holds beside them is never loaded.
__device__ __forceinline__ void attend(
    Page page, u32 first, u32 count, float soft_cap, const Octet (&queries)[HEADS + 1][OCTETS], Running& running
) {
    const u32 lane = threadIdx.x % WARP, slot = lane % PAGE;
    float scores[HEADS] = {};
    in_batches<ceil_div(OCTETS, 2)>(
        [&](u32 i) {
            const u32 octet = 2 * i + lane / PAGE;
            return slot - first < count && octet < OCTETS ? page.key(slot, octet) : Loaded{};
        },
        [&](u32 i, Octet key) {
            #pragma unroll
            for (u32 h = 0; h < HEADS; h++) scores[h] += dot(queries[h][min(2 * i + lane / PAGE, OCTETS - 1)], key, 0);
        });

    const bool is_upper = lane >= PAGE;
    float weights[PAIRS], rescales[PAIRS];
    #pragma unroll
    for (u32 pair = 0; pair < PAIRS; pair++) {
        // The halves have scored alternate octets, and each gives the other its head's part.
        const float even = scores[2 * pair], odd = scores[least(2 * pair + 1, HEADS - 1)];
        const float product = (is_upper ? odd : even) + __shfl_xor_sync(WHOLE_WARP, is_upper ? even : odd, PAGE);
        const float score = slot - first < count ? capped(product, soft_cap) : negative_infinity();
        const float peak = fmaxf(running.peaks[pair], across_lanes<Max, PAGE>(score));
        rescales[pair] = __expf(running.peaks[pair] - peak);
        weights[pair] = __expf(score - peak);
        running.peaks[pair] = peak;
        running.weights[pair] = running.weights[pair] * rescales[pair] + weights[pair];
    }
    #pragma unroll
    for (u32 h = 0; h < HEADS; h++) {
        const float rescale = of_head(rescales, h, 0);
        #pragma unroll
        for (Octet& sum : running.sums[h]) sum = sum * rescale;
    }

    #pragma unroll
    for (u32 mine = 0; mine < MY_OCTETS; mine++) {
        const u32 octet = mine * TEAM + lane % TEAM;
        in_batches<PAGE / TEAMS>(
            [&](u32 i) {
                const u32 slot = i * TEAMS + lane / TEAM;
                return slot - first < count && octet < VALUE_OCTETS ? page.value(slot, octet) : Loaded{};
            },
            [&](u32 i, Octet value) {
                #pragma unroll
                for (u32 h = 0; h < HEADS; h++) {
                    const float weight = of_head(weights, h, i * TEAMS + lane / TEAM);
                    running.sums[h][mine] = scaled_add(value, weight, running.sums[h][mine]);
                }
            });
    }
}

__device__ float4 across_teams(float4 v) {
    return {across_lanes<Sum, WARP, TEAM>(v.x), across_lanes<Sum, WARP, TEAM>(v.y),
            across_lanes<Sum, WARP, TEAM>(v.z), across_lanes<Sum, WARP, TEAM>(v.w)};
}

#buffer float4* out

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_decode(${parameters()}) {
    follow_earlier_kernels();
    // The heads' queries, and after them the new key.
    __shared__ Octet rotated[HEADS + 1][OCTETS];
    // Each warp's result, and after them the new token's. Stats are (peak, weight).
    __shared__ Octet part_sums[HEADS][WARPS + 1][OCTETS];
    __shared__ float2 part_stats[HEADS][WARPS + 1];

    const auto pool = THE_CACHE;
    const u32 split = blockIdx.x % splits, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 member = blockIdx.x / splits * HEADS % sharing, family = blockIdx.x / splits * HEADS / sharing;
    const u32 row = family / launch_kv_heads, kv_head = first_kv_head + family % launch_kv_heads;
    const u32 new_head = row * kv_heads + kv_head, first_head = new_head * sharing + member;
    const auto result_of = [=](u32 h) { return out + ((first_head + h) * splits + split) * (result_size / 4); };
    const bool is_partial = result_size > VALUE_DIM, has_new_token = ${int(STORES)} && split == 0;

    const int found = pool.position_of(row);
    const u32 position = max(found, 0), cached = position + ${int(not STORES)};
    const u32 oldest = position - min(position, window - 1), origin = oldest / PAGE * PAGE;
    const u32 span = ceil_div(cached - origin, splits * WARPS * PAGE) * WARPS * PAGE;
    const u32 begin = origin + split * span, end = min(begin + span, cached);
    if (found < 0 || (split > 0 && begin >= end)) {
        if (is_partial && threadIdx.x < HEADS) result_of(threadIdx.x)[VALUE_QUADS] = {LOWEST, 0};
        for (u32 i = threadIdx.x; i < HEADS * VALUE_QUADS && !is_partial; i += THREADS) result_of(0)[i] = {};
        return;
    }

    Page next = {};
    const auto look_ahead = [&](u32 first_key) {
        if (first_key < end) prefetch_page(next = pool.page_of(row, first_key, kv_head), lane);
    };
    look_ahead(begin + warp * PAGE);

    const uint3 angles = pool.angles_of(row);
    for (u32 item = threadIdx.x; item < (HEADS + has_new_token) * OCTETS; item += THREADS) {
        const u32 head = item / OCTETS, octet = item % OCTETS;
#if STORES
        // One path for q and k, so that a warp that has both does not run them in turn.
        const Octet turned = (head < HEADS ? TURNED_HEAD(q, first_head + head) : TURNED_HEAD(k, new_head))(octet);
        const Loaded key = as_cached(turned), value = as_cached(VALUE_OCTET(new_head, octet));
        rotated[head][octet] = head < HEADS ? turned * scale : widened(key);
        if (head < HEADS) {
            part_sums[head][WARPS][octet] = widened(value);
        } else if (member == 0) {
            store_token(pool.page_of(row, position, kv_head), position, octet, key, value);
        }
#else
        rotated[head][octet] = TURNED_HEAD(q, first_head + head)(octet) * scale;
        part_sums[head][WARPS][octet] = {};
#endif
    }
    __syncthreads();

    Running running;
    for (u32 first_key = begin + warp * PAGE; first_key < end; first_key += WARPS * PAGE) {
        const Page page = next;
        const u32 from = max(first_key, oldest);
        look_ahead(first_key + WARPS * PAGE);
        attend(page, from - first_key, min(end, first_key + PAGE) - from, soft_cap, rotated, running);
    }

    #pragma unroll
    for (u32 h = 0; h < HEADS; h++) {
        const float weight = across_lanes<Sum, PAGE>(running.weights[h / 2]);
        if (lane == h % 2 * PAGE) part_stats[h][warp] = {running.peaks[h / 2], weight};
        #pragma unroll
        for (u32 mine = 0; mine < MY_OCTETS; mine++) {
            const Octet sum = {across_teams(running.sums[h][mine].low), across_teams(running.sums[h][mine].high)};
            if (lane < TEAM && mine * TEAM + lane < VALUE_OCTETS) part_sums[h][warp][mine * TEAM + lane] = sum;
        }
    }
    // The last warps have the fewest pages.
    for (u32 h = WARPS - 1 - warp; h < HEADS; h += WARPS) {
        float score = 0;
        for (u32 octet = lane; octet < OCTETS && has_new_token; octet += WARP) score = dot(rotated[h][octet], rotated[HEADS][octet], score);
        score = across_lanes<Sum>(score);
        if (lane == 0) part_stats[h][WARPS] = has_new_token ? float2{capped(score, soft_cap), 1} : float2{LOWEST, 0};
    }
    __syncthreads();

    for (u32 item = threadIdx.x; item < HEADS * VALUE_QUADS; item += THREADS) {
        const u32 h = item / VALUE_QUADS, quad = item % VALUE_QUADS;
        float peak = LOWEST, weight = 0;
        float4 sum = {};
        #pragma unroll
        for (u32 part = 0; part <= WARPS; part++) peak = fmaxf(peak, part_stats[h][part].x);
        #pragma unroll
        for (u32 part = 0; part <= WARPS; part++) {
            const float factor = __expf(part_stats[h][part].x - peak);
            sum = scaled_add(reinterpret_cast<const float4*>(part_sums[h][part])[quad], factor, sum);
            weight += part_stats[h][part].y * factor;
        }
        result_of(h)[quad] = sum * __fdividef(1, weight);
        if (is_partial && quad == 0) result_of(h)[VALUE_QUADS] = {peak, weight};
    }
}
