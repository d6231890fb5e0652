// matmul.cu on tensor cores, from sm_80: both operands are rounded to TF32, and sums are float32.
//
// A block makes a tile of SIDE tokens by SIDE rows, 32 columns at a step. It loads the next step
// into registers while it multiplies this one, and rounds it on the way to shared memory. Its
// eight warps stand two high and four wide. include/mma_tf32.cu says which sums a lane holds.
#set IS_WEIGHTS = FORMAT not in ("plain", "image")
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/quads.cu" ALIGNED
#include "include/tokens.cu" TILE_TOKENS=SIDE
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE
#include "include/mma_f16.cu"
#include "include/mma_tf32.cu"

constexpr u32 SIDE = ${SIDE}, STEP = 32, QUADS = STEP / 4;
constexpr u32 WARP_TOKENS = SIDE / 2, WARP_ROWS = SIDE / 4;
// The quads of either operand that a thread carries to shared memory.
constexpr u32 CARRIED = SIDE * QUADS / THREADS;

// A line is a token or a row. The extra quad puts the same quad of eight lines in different banks.
using Lines = uint4[SIDE][QUADS + 1];

// Which line and quad a thread carries. Adjacent threads take what is adjacent in memory.
struct AlongLines {
    __device__ static u32 line(u32 i) { return (i * THREADS + threadIdx.x) / QUADS; }
    __device__ static u32 quad(u32) { return threadIdx.x % QUADS; }
};

struct AcrossLines {
    __device__ static u32 line(u32) { return threadIdx.x % SIDE; }
    __device__ static u32 quad(u32 i) { return i * (THREADS / SIDE) + threadIdx.x / SIDE; }
};

// To the nearest. The tensor cores would cut the last bits off, which biases a long sum.
__device__ u32 to_tf32(float x) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

__device__ uint4 to_tf32(float4 v) { return {to_tf32(v.x), to_tf32(v.y), to_tf32(v.z), to_tf32(v.w)}; }

// Each operand can `load` quad i of a thread's share, and turn that into `floats`. Both are zero
// past the last column.
struct Left : AlongLines {
    using Loaded = float4;
    const float* x;
    u32 columns, starts[CARRIED];

    __device__ float4 load(u32 i, u32 column) const {
        return column < columns ? load_quad(x + starts[i] + column, columns - column) : float4{};
    }
    __device__ static float4 floats(float4 loaded, u32) { return loaded; }
};

#if IS_WEIGHTS
#include "include/weights.cu" [FORMAT]

struct Right : AlongLines {
    using Matrix = Weights<${FORMAT.upper()}>;
    using Loaded = Matrix::Packed;
    Matrix weights;
    u32 first_row, columns;

    __device__ Loaded load(u32 i, u32 column) const {
        return column < columns ? weights.load_at<ALIGNED>(weights.stored_row(first_row + line(i)), column, columns) : Loaded{};
    }
    __device__ static float4 floats(Loaded loaded, u32 column) { return Matrix::floats<ALIGNED>(loaded, column); }
};
#else
#if FORMAT == "image"
#include "include/image.cu"
#else
#include "include/plain_operand.cu"
#endif

struct Right : AcrossLines {
    using Loaded = float4;
    Operand operand;
    Operand::Row row;
    u32 columns;

    __device__ float at(u32 column) const { return column < columns ? operand(row, column) : 0; }
    __device__ float4 load(u32, u32 column) const { return {at(column), at(column + 1), at(column + 2), at(column + 3)}; }
    __device__ static float4 floats(float4 loaded, u32) { return loaded; }
};
#endif

template <class Source>
struct Carrier {
    Source source;
    typename Source::Loaded waiting[CARRIED];

    __device__ __forceinline__ void load(u32 first_column) {
        #pragma unroll
        for (u32 i = 0; i < CARRIED; i++) waiting[i] = source.load(i, first_column + 4 * Source::quad(i));
    }

    __device__ __forceinline__ void store(Lines& lines, u32 first_column) const {
        #pragma unroll
        for (u32 i = 0; i < CARRIED; i++) {
            lines[Source::line(i)][Source::quad(i)] = to_tf32(Source::floats(waiting[i], first_column + 4 * Source::quad(i)));
        }
    }
};

// A warp's part of the tile, in blocks of 16 tokens by 8 rows.
struct Sums {
    u32 lane = threadIdx.x % WARP;
    u32 first_token = threadIdx.x / WARP / 4 * WARP_TOKENS, first_row = threadIdx.x / WARP % 4 * WARP_ROWS;
    float blocks[WARP_TOKENS / 16][WARP_ROWS / 8][4] = {};

    // `ldmatrix` gives lane 4g + t the word t of line g, which for TF32 is a fragment too.
    __device__ __forceinline__ void add(const Lines& tokens, const Lines& rows) {
        #pragma unroll
        for (u32 quad = 0; quad < QUADS; quad += 2) {
            uint4 b[WARP_ROWS / 16];
            #pragma unroll
            for (u32 n = 0; n < WARP_ROWS / 16; n++) {
                b[n] = load_fragments(&rows[first_row + 16 * n + lane / 16 * 8 + lane % 8][quad + lane / 8 % 2]);
            }
            #pragma unroll
            for (u32 m = 0; m < WARP_TOKENS / 16; m++) {
                const uint4 a = load_fragments(&tokens[first_token + 16 * m + lane % 16][quad + lane / 16]);
                #pragma unroll
                for (u32 n = 0; n < WARP_ROWS / 16; n++) {
                    mma_tf32(blocks[m][2 * n], a, b[n].x, b[n].y);
                    mma_tf32(blocks[m][2 * n + 1], a, b[n].z, b[n].w);
                }
            }
        }
    }

    // Calls `visit(token, row, sum)`, with places in the tile.
    template <class Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
        #pragma unroll
        for (u32 eight = 0; eight < WARP_TOKENS / 8; eight++) {
            #pragma unroll
            for (u32 i = 0; i < WARP_ROWS / 4; i++) {
                const u32 n = i / 2, token = first_token + 8 * eight + lane / 4, row = first_row + 8 * n + lane % 4 * 2 + i % 2;
                visit(token, row, blocks[eight / 2][n][eight % 2 * 2 + i % 2]);
            }
        }
    }
};

#buffer const float* x
#buffer const ${"void" if IS_WEIGHTS else "float"}* w

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul_tf32(${parameters()}) {
    follow_earlier_kernels();
#include "include/strided.cu" "x"
    __shared__ Lines token_lines, row_lines;
    // Blocks for different tokens of the same rows are neighbours, and share them in L2.
    const TokenTile tile = TOKENS_OF(blockIdx.x % token_tiles);
    if (tile.count == 0) return;
    const u32 split = blockIdx.x / token_tiles % splits, place = blockIdx.x / token_tiles / splits;
    const u32 row_tiles = ceil_div(w_rows, SIDE), first_row = place % row_tiles * SIDE, batch = place / row_tiles;
    const u32 begin = split * span, end = min(columns, begin + span);

    Carrier<Left> left{{{}, x + x_offset(batch), columns}};
    #pragma unroll
    for (u32 i = 0; i < CARRIED; i++) left.source.starts[i] = tile.source(Left::line(i)) * columns;
#if IS_WEIGHTS
    Carrier<Right> right{{{}, WEIGHTS_OF(w, ${FORMAT.upper()}), first_row, columns}};
#else
#include "include/strided.cu" "w"
    const Operand operand = OPERAND_AT(w + w_offset(batch));
    Carrier<Right> right{{{}, operand, operand.row(min(first_row + Right::line(0), w_rows - 1)), columns}};
#endif

    Sums sums;
    left.load(begin);
    right.load(begin);
    #pragma unroll 1
    for (u32 column = begin; column < end; column += STEP) {
        left.store(token_lines, column);
        right.store(row_lines, column);
        __syncthreads();
        if (column + STEP < end) {
            left.load(column + STEP);
            right.load(column + STEP);
        }
        if (sums.first_token < tile.count) sums.add(token_lines, row_lines);
        __syncthreads();
    }

    const auto output = EPILOGUE_OF_w;
    sums.for_each([&](u32 t, u32 row, float sum) {
        if (t < tile.count && first_row + row < w_rows) {
            output.finish((batch * tokens + tile.slot(t)) * splits + split, first_row + row, sum);
        }
    });
}
