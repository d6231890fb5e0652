// A group's offset applies to all its weights, so it meets only the sum of its activations. Over a
// step, that is a small product of its own: a float for each row and group, by one for each token
// and group.
#if OFFSETS_IN_TF32
#include "include/mma_tf32.cu"

// Tensor cores spare each sum an instruction for each group. TF32 has 11 bits, so each factor is
// split in two, and all four products of those pieces are added.
struct Pieces {
    u32 high, low;

    __device__ Pieces(float value)
        : high(__float_as_uint(value) & 0xffffe000), low(__float_as_uint(value - __uint_as_float(high))) {}
};

// Lane 4g + t holds group t of line g. A has the high pieces of a row, and then its low ones. Two
// products take the mixed pairs, and a third takes high by high and low by low.
struct SmallProduct {
    // In the factors of eight lines, taken as 32 floats, each lane has its own.
    int row_factor, token_factor;

    __device__ SmallProduct(Place place)
        : row_factor(kept(place.warp_line * DEPTH + place.lane)), token_factor(kept(place.warp_token * DEPTH + place.lane)) {}

    __device__ __forceinline__ void add(const float4* by_row, const float4* by_token, u32 token_count, Sums& sums) const {
        uint4 rows[2];
        #pragma unroll
        for (int m = 0; m < 2; m++) {
            const Pieces top(of_group(by_row[16 * m], row_factor)), bottom(of_group(by_row[16 * m + 8], row_factor));
            rows[m] = {top.high, bottom.high, top.low, bottom.low};
        }
        #pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (lacks_chunk(chunk, token_count)) break;
            #pragma unroll
            for (int n = 0; n < 2; n++) {
                const Pieces token(of_group(by_token[chunk * CHUNK_TOKENS + 8 * n], token_factor));
                #pragma unroll
                for (int m = 0; m < 2; m++) {
                    float (&products)[4] = sums.chunks[chunk].products[m][n];
                    mma_tf32(products, uint2{rows[m].x, rows[m].y}, token.low);
                    mma_tf32(products, uint2{rows[m].z, rows[m].w}, token.high);
                    mma_tf32(products, rows[m], token.high, token.low);
                }
            }
        }
    }
};
#else
struct SmallProduct {
    Place place;

    __device__ __forceinline__ void add(const float4* by_row, const float4* by_token, u32 token_count, Sums& sums) const {
        float4 rows[LANE_ROWS];
        #pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) rows[r] = by_row[place.line(r)];
        #pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (lacks_chunk(chunk, token_count)) break;
            #pragma unroll
            for (int t = 0; t < LANE_TOKENS; t++) {
                const float4 token = by_token[place.token(chunk, t)];
                #pragma unroll
                for (int r = 0; r < LANE_ROWS; r++) sums.chunks[chunk].at(r, t) = dot(rows[r], token, sums.chunks[chunk].at(r, t));
            }
        }
    }
};
#endif
