// A step on f16 or bf16 tensor cores, which add to the sums by themselves.
#include "include/mma_f16.cu" ARCHITECTURE

#if FORMAT == "bf16"
// As mma_f16, from sm_80.
__device__ void mma_bf16(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}
#endif

struct Multiplier {
    Place place;
    FragmentRow weights = weights_fragment(place), tokens = tokens_fragment(place);

    __device__ __forceinline__ void add_products(const WeightTile& w, const TokenLines& x, u32 token_count, Sums& sums) const {
        uint4 rows[DEPTH][2];
        #pragma unroll
        for (int group = 0; group < DEPTH; group++) {
            #pragma unroll
            for (int m = 0; m < 2; m++) rows[group][m] = load_fragments(weights.in(w.lines + 16 * m, group));
        }
        #pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (lacks_chunk(chunk, token_count)) break;
            #pragma unroll
            for (int group = 0; group < DEPTH; group++) {
                const uint4 b = load_fragments(tokens.in(x.lines + chunk * CHUNK_TOKENS, group));
                #pragma unroll
                for (int m = 0; m < 2; m++) {
                    mma_${FORMAT}(sums.chunks[chunk].products[m][0], rows[group][m], b.x, b.y);
                    mma_${FORMAT}(sums.chunks[chunk].products[m][1], rows[group][m], b.z, b.w);
                }
            }
        }
    }
};
