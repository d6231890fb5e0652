// The arithmetic of gemm.cu: a step of a warp's 32 rows by its tokens, in the chunks that `count` reaches.
#takes INT8
#if MMA
#include "include/mma.cu"
#endif
#if INT8
#include "include/int8_dot.cu"
#endif

// A lane has the layout of a tensor core's result: every eighth row, by two tokens of each eight.
// A signed index cannot wrap, so the compiler folds its constant part into the instruction.
struct Part {
    int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP % 4 * 32, first_token = threadIdx.x / WARP / 4 * 16;
    int my_row = kept(first_row + lane / 4), my_token = kept(first_token + lane % 4 * 2);
    // The 16 bytes that it names to `ldmatrix`, in a tile of weights and in one of tokens.
    int w_place = kept((first_row + lane % 16) * LINE + lane / 16);
    int x_place = kept((first_token + lane / 16 * 8 + lane % 8) * LINE + lane / 8 % 2);
    // Of eight lines' factors, lane 4g + t takes group t of line g.
    int w_factor = kept(4 * first_row + lane), x_factor = kept(4 * first_token + lane);
#if MMA and INT8
    int x_rest = Format::HALVES ? 0 : kept(4 * ((first_token + lane / 4) * LINE + 2 * DEPTH) + lane % 4);
#endif
#if MMA
    uint4 magic = magic_words();
#endif

    __device__ int row(int r) const { return my_row + 8 * r; }
    __device__ int token(int chunk, int t) const { return my_token + (32 * chunk + t / 2 * 8 + t % 2); }
};

// Four rows by four tokens, as the results of 2 x 2 tensor-core products.
struct Sums {
    float blocks[2][2][4];

    __device__ float& at(u32 r, u32 t) { return blocks[r / 2][t / 2][r % 2 * 2 + t % 2]; }
};

#if INT8
// An offset times a sum of activations is a small product of its own, over a step's groups. Tensor
// cores take that too, which spares each sum an instruction for each group. In bf16 pieces, largest
// first, an offset is a + b and a sum c + d + e. The products ad + ac, bc + ae and bd keep float32's bits.
// Q2_K, whose halves leave no registers for e, takes (a + b)(c + d), which keeps 17.
__device__ float as_factor(float value) { return ${"__uint_as_float(split_bf16(value))" if MMA else "value"}; }
#endif

#if MMA
// A warp's rows, in registers.
struct Rows {
    const Line* weights;
    uint4 fragments[DEPTH][2];

    __device__ Rows(const Line* tile, Part part) : weights(tile) {
        const uint4* mine = tile->halves[0] + part.w_place;
        #pragma unroll
        for (u32 i = 0; i < 2 * DEPTH; i++) fragments[i / 2][i % 2] = load_fragments(mine + (i % 2 * 16 * LINE + i / 2 * 2));
    }

    // Both halves of a group of eight tokens, and then of eight more.
    __device__ static uint4 tokens(const Line* tile, Part part, int chunk, int group, int first_half = 0) {
        return load_fragments(tile->halves[0] + (part.x_place + (part.lane & 8 ? -first_half : first_half)) + (32 * chunk * LINE + 2 * group));
    }

#if INT8
    // Where halves have scales of their own, they take turns, since registers hold only one's.
    __device__ __forceinline__ void multiply(const Shared& shared, const Line* tile, Part part, u32 count, Sums (&sums)[CHUNKS]) {
        #pragma unroll 1
        for (u32 half = 0; half <= Format::HALVES; half++) {
            float4 scales[4];
            uint4 offsets[2];
            uint2 low_offsets[2];
            #pragma unroll
            for (u32 r = 0; r < 4; r++) scales[r] = shared.w_scales[half][part.row(r)];
            #pragma unroll
            for (u32 m = 0; m < 2 * Format::OFFSET; m++) {
                const u32* pieces = reinterpret_cast<const u32*>(shared.w_offsets[half]) + part.w_factor + 64 * m;
                const u32 order = Format::HALVES ? 0x1032 : 0x3232;
                offsets[m] = {__byte_perm(pieces[0], 0, order), __byte_perm(pieces[32], 0, order), pieces[0], pieces[32]};
                low_offsets[m] = {pieces[0] & 0xffff, pieces[32] & 0xffff};
            }
            #pragma unroll
            for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
                if (chunk && 32 * chunk >= count) break;
                add_products(tile, part, chunk, half, scales, sums[chunk]);
                #pragma unroll
                for (u32 block = 0; block < 4 * Format::OFFSET; block++) {
                    const u32 m = block / 2, n = block % 2;
                    const u32 pieces = (reinterpret_cast<const u32*>(shared.x_sums[half]) + part.x_factor)[128 * chunk + 32 * n];
                    if (Format::HALVES) {
                        mma_bf16(sums[chunk].blocks[m][n], offsets[m], pieces, pieces);
                        continue;
                    }
                    const u32 ends = reinterpret_cast<const u32*>(weights)[part.x_rest + 4 * (32 * chunk + 8 * n) * LINE];
                    mma_bf16(sums[chunk].blocks[m][n], offsets[m], pieces, ends);
                    mma_bf16(sums[chunk].blocks[m][n], low_offsets[m], pieces);
                }
            }
            #pragma unroll
            for (u32 i = 0; i < 2 * DEPTH; i++) {
                uint4& a = fragments[i / 2][i % 2];
                a = {a.z, a.w, a.z, a.w};
            }
        }
    }

    __device__ __forceinline__ void add_products(
        const Line* tile, Part part, u32 chunk, u32 half, const float4* scales, Sums& sums
    ) const {
        float4 x_scales[4];
        #pragma unroll
        for (u32 t = 0; t < 4; t++) x_scales[t] = tile[part.token(chunk, t)].x_scales;
        #pragma unroll
        for (u32 group = 0; group < DEPTH; group++) {
            const uint4 b = tokens(tile, part, chunk, group, half);
            #pragma unroll
            for (u32 block = 0; block < 4; block++) {
                const u32 n = block / 2, m = block % 2, word = element(b, 2 * n);
                const uint4 a = fragments[group][m];
                const float4 products = Format::HALVES ? mma_16_columns(a.x, a.y, word, part.magic)
                                                       : mma_32_columns(a, word, element(b, 2 * n + 1), part.magic);
                #pragma unroll
                for (u32 i = 0; i < 4; i++) {
                    const u32 r = 2 * m + i / 2, t = 2 * n + i % 2;
                    const float scale = element(scales[r], group);
                    // A scale has at most 22 significant bits and MAGIC has 2, so their product is
                    // exact, and one instruction both converts the integer and scales it.
                    const float value = fmaf(element(products, i), scale, -MAGIC * scale);
                    sums.at(r, t) = fmaf(value, element(x_scales[t], group), sums.at(r, t));
                }
            }
        }
    }
#else
    __device__ __forceinline__ void multiply(const Shared&, const Line* tile, Part part, u32 count, Sums (&sums)[CHUNKS]) const {
        #pragma unroll
        for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk && 32 * chunk >= count) break;
            #pragma unroll
            for (u32 group = 0; group < DEPTH; group++) {
                const uint4 b = tokens(tile, part, chunk, group);
                #pragma unroll
                for (u32 block = 0; block < 4; block++) {
                    const u32 n = block / 2, m = block % 2;
                    mma_${FORMAT}(sums[chunk].blocks[m][n], fragments[group][m], element(b, 2 * n), element(b, 2 * n + 1));
                }
            }
        }
    }
#endif
};
#else
// A warp's rows, which stay in shared memory.
struct Rows {
    const Line* lines;

    __device__ Rows(const Line* tile, Part) : lines(tile) {}

    __device__ __forceinline__ void multiply(const Shared& shared, const Line* tile, Part part, u32 count, Sums (&sums)[CHUNKS]) const {
        #pragma unroll
        for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
            if (32 * chunk < count) add_products(shared, tile, part, chunk, sums[chunk]);
        }
    }

    __device__ __forceinline__ void add_products(const Shared& shared, const Line* tile, Part part, u32 chunk, Sums& sums) const {
        #pragma unroll 1
        for (u32 group = 0; group < DEPTH; group++) {
            const auto of = [=](const Factors& factors, u32 line) { return reinterpret_cast<const float*>(factors + line)[group]; };
            Int8Group x[4];
            #pragma unroll
            for (u32 t = 0; t < 4; t++) {
                const u32 token = part.token(chunk, t);
                const uint4* halves = tile[token].halves[group];
                const float sum = of(shared.x_sums[0], token) + (Format::HALVES ? of(shared.x_sums[1], token) : 0);
                x[t] = {halves[0], halves[1], reinterpret_cast<const float*>(&tile[token].x_scales)[group], -sum};
            }
            #pragma unroll
            for (u32 r = 0; r < 4; r++) {
                const u32 row = part.row(r);
                const uint4* halves = lines[row].halves[group];
                const Unit w{halves[0], halves[1], {of(shared.w_scales[0], row), of(shared.w_scales[1], row)},
                             {of(shared.w_offsets[0], row), of(shared.w_offsets[1], row)}};
                #pragma unroll
                for (u32 t = 0; t < 4; t++) sums.at(r, t) = dot<Format>(w, x[t], sums.at(r, t));
            }
        }
    }
};
#endif
