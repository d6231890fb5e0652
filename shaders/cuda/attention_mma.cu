// attention.cu for a CACHE of f16 or q8_0, on tensor cores: q, k, v and the softmax's weights go in
// as f16, and all sums are float32. include/query_tile.cu says which queries and keys a block owns.
//
// A warp owns 16 queries, which stay in registers with their results. With g = lane / 4 and
// t = lane % 4, a lane has the columns 2t and 2t + 1 of the queries g and g + 8, in every octet of
// a head and in every eight scores. Scores therefore come out of one product in the layout in
// which weights go into the next. It loads the values while it scores, and the next keys while it
// sums.
#include "include/query_tile.cu"
#include "include/mma_f16.cu"

#if CACHE == "q8_0"
__device__ uint4 as_f16(Loaded octet) { return as_f16(widened(octet)); }
#else
__device__ uint4 as_f16(Loaded octet) { return octet; }
#endif

extern "C" __global__ void __launch_bounds__(THREADS) attention_mma(${parameters()}) {
    // Either way, the same octet of eight adjacent keys covers all banks.
    __shared__ uint4 key_tile[OCTETS][KEYS], value_tile[KEYS][OCTETS + 1];

    const auto block = THIS_BLOCK;
    if (!block.count()) return;
    const Range range = block.stretch();
    const u32 lane = threadIdx.x % WARP, column = lane % 4 * 2, top = threadIdx.x / WARP * 16 + lane / 4;
    const bool is_busy = threadIdx.x / WARP * 16 < block.count() && range.begin < range.end;

    StagedKeys staged_keys;
    StagedValues staged_values;
    staged_keys.load(block, range.begin / KEYS * KEYS, range);

    Range seen[2];
    u32 queries[OCTETS][2];
    #pragma unroll
    for (u32 half = 0; half < 2; half++) {
        seen[half] = block.seen_by(top + 8 * half);
        const float* query = q + block.query(top + 8 * half).row_head * HEAD_DIM + column;
        #pragma unroll
        for (u32 octet = 0; octet < OCTETS; octet++) {
            const float2 pair = is_busy ? *reinterpret_cast<const float2*>(query + 8 * octet) : float2{};
            queries[octet][half] = to_f16_pair(pair.x, pair.y);
        }
    }

    float peaks[2] = {LOWEST, LOWEST}, weight_sums[2] = {}, sums[OCTETS][4] = {};
    for (u32 first_key = range.begin / KEYS * KEYS; first_key < range.end; first_key += KEYS) {
        staged_keys.octets.for_each([&](Loaded item, u32 key, u32 octet) { key_tile[octet][key] = as_f16(item); });
        __syncthreads();
        staged_values.load(block, first_key, range);

        u32 weights[KEYS / 8][2];
        if (is_busy) {
            float scores[KEYS / 8][4] = {};
            #pragma unroll
            for (u32 octet = 0; octet < OCTETS; octet += 2) {
                const uint4 a = {queries[octet][0], queries[octet][1], queries[octet + 1][0], queries[octet + 1][1]};
                #pragma unroll
                for (u32 n = 0; n < KEYS / 8; n += 2) {
                    const uint4 b = load_fragments(&key_tile[octet + lane / 8 % 2][8 * (n + lane / 16) + lane % 8]);
                    mma_f16(scores[n], a, b.x, b.y);
                    mma_f16(scores[n + 1], a, b.z, b.w);
                }
            }

            #pragma unroll
            for (u32 half = 0; half < 2; half++) {
                float peak = peaks[half];
                #pragma unroll
                for (u32 i = 0; i < KEYS / 4; i++) {
                    float& score = scores[i / 2][2 * half + i % 2];
                    score = seen[half].has(first_key + i / 2 * 8 + column + i % 2) ? capped(score * scale, soft_cap) : negative_infinity();
                    peak = fmaxf(peak, score);
                }
                peak = across_lanes<Max, 4>(peak);
                const float rescale = __expf(peaks[half] - peak);
                peaks[half] = peak;
                weight_sums[half] *= rescale;
                #pragma unroll
                for (u32 i = 0; i < 2 * OCTETS; i++) sums[i / 2][2 * half + i % 2] *= rescale;
                #pragma unroll
                for (u32 n = 0; n < KEYS / 8; n++) {
                    const float low = __expf(scores[n][2 * half] - peak), high = __expf(scores[n][2 * half + 1] - peak);
                    weight_sums[half] += low + high;
                    weights[n][half] = rounded_f16_pair(low, high);
                }
            }
        }
        staged_values.octets.for_each([&](Loaded item, u32 key, u32 octet) { value_tile[key][octet] = as_f16(item); });
        __syncthreads();
        staged_keys.load(block, first_key + KEYS, range);

        if (is_busy) {
            #pragma unroll
            for (u32 n = 0; n < KEYS / 8; n += 2) {
                const uint4 a = {weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1]};
                #pragma unroll
                for (u32 octet = 0; octet < OCTETS; octet += 2) {
                    const uint4 b = load_transposed_fragments(&value_tile[8 * n + lane % 16][octet + lane / 16]);
                    mma_f16(sums[octet], a, b.x, b.y);
                    mma_f16(sums[octet + 1], a, b.z, b.w);
                }
            }
        }
    }

    // The largest weight is 1, so only a query that saw no key has a smaller sum. It gives zeros.
    #pragma unroll
    for (u32 half = 0; half < 2; half++) {
        const float weight = across_lanes<Sum, 4>(weight_sums[half]), factor = __fdividef(1, fmaxf(weight, 1));
        float* result = block.finish(top + 8 * half, out, result_size, {peaks[half], weight}, column == 0);
        if (!result) continue;
        #pragma unroll
        for (u32 octet = 0; octet < OCTETS; octet++) {
            *reinterpret_cast<float2*>(result + 8 * octet + column) = {sums[octet][2 * half] * factor, sums[octet][2 * half + 1] * factor};
        }
    }
}
