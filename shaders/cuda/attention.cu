// Attention for many queries, in float32, with an online softmax, so that scores never reach global
// memory. Keys and values come from the buffers k and v, or from a CACHE that several sequences
// share. include/query_tile.cu says which of them a block owns.
//
// It loads the values while it scores, and the next keys while it sums. A team of 16 lanes owns up
// to four queries. Each lane keeps their scores for every 16th key in registers, and then their
// sums for every 16th quad of the values, so that a load from shared memory serves several.
#include "include/query_tile.cu"

constexpr u32 LANES = 16, TEAMS = THREADS / LANES, QUADS = 2 * OCTETS;
constexpr u32 MY_QUERIES = QUERIES / TEAMS, MY_KEYS = ceil_div(KEYS, LANES), MY_QUADS = ceil_div(QUADS, LANES);

// A row has the low quads of its octets and then the high ones, so that adjacent octets are stored
// to adjacent banks. The extra quad puts the same quad of neighbouring rows in different banks.
using Row = float4[QUADS + 1];

template <class Item, u32 ROWS, bool BY_OCTET>
__device__ void stage(Staged<Item, ROWS, BY_OCTET>& octets, Row* tile, float factor = 1) {
    octets.for_each([&](Item item, u32 row, u32 octet) {
        const Octet values = widened(item) * factor;
        tile[row][octet] = values.low;
        tile[row][OCTETS + octet] = values.high;
    });
}

// Two blocks on an SM would leave too few registers for the results of large heads.
extern "C" __global__ void __launch_bounds__(THREADS, HEAD_DIM > 64 ? 1 : 2) attention(${parameters()}) {
    follow_earlier_kernels();
    __shared__ Row query_tile[QUERIES], kv_tile[KEYS];
    // By key, with a team's queries side by side. The padding spreads keys over the banks.
    __shared__ alignas(16) float weights[KEYS][QUERIES + 4];

    const auto block = THIS_BLOCK;
    if (!block.count()) return;
    const Range range = block.stretch();
    const u32 lane = threadIdx.x % LANES, first_row = threadIdx.x / LANES * MY_QUERIES;
    const bool is_busy = threadIdx.x / WARP * (WARP / LANES) * MY_QUERIES < block.count();

    Range seen[MY_QUERIES];
    float peaks[MY_QUERIES], weight_sums[MY_QUERIES] = {};
    float4 sums[MY_QUERIES][MY_QUADS] = {};
#if MASK
    u32 mask_rows[MY_QUERIES];
#endif
    #pragma unroll
    for (u32 r = 0; r < MY_QUERIES; r++) {
        seen[r] = block.seen_by(first_row + r);
        peaks[r] = LOWEST;
#if MASK
        const Query query = block.query(first_row + r);
        mask_rows[r] = mask_starts[block.tile.sequence] + query.head * mask_head_step + query.token * mask_query_step;
#endif
    }
    const auto masked = [&](float score, u32 r, u32 key) {
#if MASK
        const auto entry = mask[mask_rows[r] + key * mask_key_step];
        return ${"score + entry" if MASK == "f32" else "entry ? score : negative_infinity()"};
#else
        return score;
#endif
    };

    Staged<Octet, QUERIES> staged_queries;
    StagedKeys staged_keys;
    StagedValues staged_values;
    const Range needed = {0, range.begin < range.end ? block.count() : 0};
    staged_queries.load(0, needed, [&](u32 number, u32 octet) { return load_octet<HEAD_DIM>(q, block.query(number).row_head, octet); });
    stage(staged_queries, query_tile, scale);
    staged_keys.load(block, range.begin / KEYS * KEYS, range);

    for (u32 first_key = range.begin / KEYS * KEYS; first_key < range.end; first_key += KEYS) {
        stage(staged_keys.octets, kv_tile);
        __syncthreads();
        staged_values.load(block, first_key, range);

        if (is_busy) {
            float scores[MY_QUERIES][MY_KEYS] = {};
            #pragma unroll 4
            for (u32 quad = 0; quad < QUADS; quad++) {
                #pragma unroll
                for (u32 c = 0; c < MY_KEYS; c++) {
                    const float4 key = kv_tile[(c * LANES + lane) % KEYS][quad];
                    #pragma unroll
                    for (u32 r = 0; r < MY_QUERIES; r++) scores[r][c] = dot(query_tile[first_row + r][quad], key, scores[r][c]);
                }
            }

            #pragma unroll
            for (u32 r = 0; r < MY_QUERIES; r++) {
                float peak = peaks[r];
                #pragma unroll
                for (u32 c = 0; c < MY_KEYS; c++) {
                    const u32 key = first_key + c * LANES + lane;
                    const bool visible = lane < KEYS && seen[r].has(key);
                    scores[r][c] = visible ? masked(capped(scores[r][c], soft_cap), r, key) : negative_infinity();
                    peak = fmaxf(peak, scores[r][c]);
                }
                peak = across_lanes<Max, LANES>(peak);
                const float rescale = __expf(peaks[r] - peak);
                peaks[r] = peak;
                weight_sums[r] *= rescale;
                #pragma unroll
                for (float4& sum : sums[r]) sum = sum * rescale;
                #pragma unroll
                for (float& score : scores[r]) weight_sums[r] += score = __expf(score - peak);
            }
            #pragma unroll
            for (u32 i = 0; i < MY_KEYS * MY_QUERIES; i++) {
                const u32 c = i / MY_QUERIES, r = i % MY_QUERIES;
                if (lane < KEYS) weights[c * LANES + lane][first_row + r] = scores[r][c];
            }
        }
        __syncthreads();
        stage(staged_values.octets, kv_tile);
        __syncthreads();
        staged_keys.load(block, first_key + KEYS, range);

        if (is_busy) {
            #pragma unroll 4
            for (u32 key = 0; key < KEYS; key++) {
                #pragma unroll
                for (u32 i = 0; i < MY_QUADS; i++) {
                    const float4 value = kv_tile[key][min(i * LANES + lane, QUADS - 1)];
                    #pragma unroll
                    for (u32 r = 0; r < MY_QUERIES; r++) sums[r][i] = scaled_add(value, weights[key][first_row + r], sums[r][i]);
                }
            }
        }
        __syncthreads();
    }

    // The largest weight is 1, so only a query that saw no key has a smaller sum. It gives zeros.
    #pragma unroll
    for (u32 r = 0; r < MY_QUERIES; r++) {
        const float weight = across_lanes<Sum, LANES>(weight_sums[r]), factor = __fdividef(1, fmaxf(weight, 1));
        float* result = block.finish(first_row + r, out, result_size, {peaks[r], weight}, lane == 0);
        #pragma unroll
        for (u32 i = 0; i < MY_QUADS; i++) {
            const u32 quad = i * LANES + lane, column = quad % OCTETS * 8 + quad / OCTETS * 4;
            if (result && quad < QUADS && column < VALUE_DIM) store_quad(result + column, VALUE_DIM - column, sums[r][i] * factor);
        }
    }
}
