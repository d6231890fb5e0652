// attention.cu for a CACHE of f16 or q8_0, on tensor cores: q, k, v and the softmax's weights go in
// as f16, and all sums are float32. include/query_tile.cu says which queries and keys a block owns.
//
// A warp owns 16 queries, which stay in registers with their results. With g = lane / 4 and
// t = lane % 4, a lane has the columns 2t and 2t + 1 of the queries g and g + 8, in every octet of
// a head and in every eight scores. Scores therefore come out of one product in the layout in
// which weights go into the next.
//
// A step's values are on their way while its keys are scored, and the next keys while the values
// are summed. A page's number is requested a whole step before the copy that needs it.
#include "include/query_tile.cu"
#include "include/mma_f16.cu" ARCHITECTURE
#include "include/page_copies.cu"

constexpr u32 WARP_QUERIES = 16;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

__device__ u32 lane() { return threadIdx.x % WARP; }
__device__ u32 my_column() { return lane() % 4 * 2; }
// Of a lane's two queries, `half` 0 is the upper one.
__device__ u32 my_query(u32 half) { return threadIdx.x / WARP * WARP_QUERIES + 8 * half + lane() / 4; }

// For each eight keys: two of the upper query, and two of the lower.
using Scores = float[KEYS / 8][4];

struct Queries {
    u32 pairs[OCTETS][2];
    Range seen[2];

    __device__ Queries(const Block& block, const float* q, bool is_busy) {
        #pragma unroll
        for (u32 half = 0; half < 2; half++) {
            seen[half] = block.seen_by(my_query(half));
            const float* query = q + block.query(my_query(half)).row_head * HEAD_DIM + my_column();
            #pragma unroll
            for (u32 octet = 0; octet < OCTETS; octet++) {
                const float2 pair = is_busy ? *reinterpret_cast<const float2*>(query + 8 * octet) : float2{};
                pairs[octet][half] = to_f16_pair(pair.x, pair.y);
            }
        }
    }

    // These two ask about all the queries of the warp.
    __device__ bool see_any(Range keys) const { return __any_sync(WHOLE_WARP, seen[0].overlaps(keys) || seen[1].overlaps(keys)); }
    __device__ bool see_all(Range keys) const { return __all_sync(WHOLE_WARP, seen[0].covers(keys) && seen[1].covers(keys)); }

    __device__ __forceinline__ void multiply(KeyTile& keys, Scores& scores) const {
        #pragma unroll
        for (u32 octet = 0; octet < OCTETS; octet += 2) {
            const uint4 a = {pairs[octet][0], pairs[octet][1], pairs[octet + 1][0], pairs[octet + 1][1]};
            #pragma unroll
            for (u32 n = 0; n < KEYS / 8; n += 2) {
                const uint4 b = load_fragments(&keys.octets[n / 2][octet + lane() / 8 % 2][lane() / 16 * 8 + lane() % 8]);
                mma_f16(scores[n], a, b.x, b.y);
                mma_f16(scores[n + 1], a, b.z, b.w);
            }
        }
    }

    __device__ __forceinline__ void hide_unseen(u32 first_key, Scores& scores) const {
        #pragma unroll
        for (u32 n = 0; n < KEYS / 8; n++) {
            #pragma unroll
            for (u32 i = 0; i < 4; i++) {
                if (!seen[i / 2].has(first_key + 8 * n + my_column() + i % 2)) scores[n][i] = negative_infinity();
            }
        }
    }
};

// An online softmax in base 2, which is what the hardware's exponential has. `sums` and `weights`
// are relative to 2^peak, and `weights` counts only this lane's keys.
struct Running {
    float peaks[2] = {LOWEST, LOWEST}, weights[2] = {}, sums[VALUE_OCTETS][4] = {};

    // Gives the weights of a query's keys, as pairs of f16.
    __device__ __forceinline__ void weigh(u32 half, const Scores& scores, u32 (&pairs)[KEYS / 8][2]) {
        float peak = peaks[half];
        #pragma unroll
        for (u32 n = 0; n < KEYS / 8; n++) peak = fmaxf(peak, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
        peak = across_lanes<Max, 4>(peak);
        const float rescale = exp2f(peaks[half] - peak);
        peaks[half] = peak;
        weights[half] *= rescale;
        #pragma unroll
        for (u32 i = 0; i < 2 * VALUE_OCTETS; i++) sums[i / 2][2 * half + i % 2] *= rescale;
        #pragma unroll
        for (u32 n = 0; n < KEYS / 8; n++) {
            const float low = exp2f(scores[n][2 * half] - peak), high = exp2f(scores[n][2 * half + 1] - peak);
            weights[half] += low + high;
            pairs[n][half] = rounded_f16_pair(low, high);
        }
    }

    __device__ __forceinline__ void add(const u32 (&pairs)[KEYS / 8][2], ValueTile& values) {
        #pragma unroll
        for (u32 n = 0; n < KEYS / 8; n += 2) {
            const uint4 a = {pairs[n][0], pairs[n][1], pairs[n + 1][0], pairs[n + 1][1]};
            #pragma unroll
            for (u32 octet = 0; octet < VALUE_OCTETS; octet += 2) {
                const uint4 b = load_transposed_fragments(&values.at(8 * n + lane() % 16, octet + lane() / 16));
                mma_f16(sums[octet], a, b.x, b.y);
                mma_f16(sums[octet + 1], a, b.z, b.w);
            }
        }
    }

    // The largest weight is 1, so only a query that saw no key has a smaller sum. It gives zeros.
    __device__ __forceinline__ void store(u32 half, const Block& block, float* out, u32 result_size) const {
        const float weight = across_lanes<Sum, 4>(weights[half]), factor = __fdividef(1, fmaxf(weight, 1));
        float* result = block.finish(my_query(half), out, result_size, {peaks[half] * LN_2, weight}, my_column() == 0);
        if (!result) return;
        #pragma unroll
        for (u32 octet = 0; octet < VALUE_OCTETS; octet++) {
            *reinterpret_cast<float2*>(result + 8 * octet + my_column()) = {sums[octet][2 * half] * factor, sums[octet][2 * half + 1] * factor};
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) attention_mma(${parameters()}) {
    follow_earlier_kernels();
    __shared__ KeyTile key_tile;
    __shared__ ValueTile value_tile;

    const auto block = THIS_BLOCK;
    if (!block.count()) return;
    const Range range = block.stretch();
    const u32 origin = range.begin / KEYS * KEYS;
    const bool is_busy = threadIdx.x / WARP * WARP_QUERIES < block.count() && range.begin < range.end;

    PageCopy<KeyTile> keys{key_tile};
    PageCopy<ValueTile> values{value_tile};
    Page page = block.source.cache.page_at(look_up_page(block, origin, range), block.kv_head);
    int next_page = look_up_page(block, origin + KEYS, range);
    if (origin < range.end) keys.start(page, origin, range);

    const Queries queries(block, q, is_busy);
    Running running;
    #pragma unroll 1
    for (u32 first_key = origin; first_key < range.end; first_key += KEYS) {
        const Range step = {first_key, first_key + KEYS};
        const bool sees_any = is_busy && queries.see_any(step);
        keys.finish();
        __syncthreads();
        values.start(page, first_key, range);

        u32 weights[KEYS / 8][2];
        if (sees_any) {
            Scores scores = {};
            queries.multiply(key_tile, scores);
            #pragma unroll
            for (u32 i = 0; i < KEYS / 2; i++) {
                float& score = scores[i / 4][i % 4];
                score = ${"capped(score * scale, soft_cap) * LOG2_E" if CAPPED else "score * (scale * LOG2_E)"};
            }
            if (!queries.see_all(step)) queries.hide_unseen(first_key, scores);
            running.weigh(0, scores, weights);
            running.weigh(1, scores, weights);
        }

        values.finish();
        __syncthreads();
        page = block.source.cache.page_at(next_page, block.kv_head);
        if (step.end < range.end) keys.start(page, step.end, range);
        next_page = look_up_page(block, step.end + KEYS, range);
        if (sees_any) running.add(weights, value_tile);
    }
    running.store(0, block, out, result_size);
    running.store(1, block, out, result_size);
}
