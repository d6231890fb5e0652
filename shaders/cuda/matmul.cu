// The float32 product of x, which has `tokens` rows of `columns` values, and a right operand that
// gives each `rows` results. By its FORMAT, that is a "plain" (columns, rows) matrix, an "image"
// that x convolves, or (rows, columns) weights in any format. Both may have batch axes.
//
// A thread keeps the sums of TOKENS tokens by ROWS rows, which lie LANES apart so that neighbouring
// threads load and store adjacent values.
//
// If STAGED, 16 x 16 threads make a tile of 16 * TOKENS tokens by 16 * ROWS rows. They bring both
// operands through shared memory, 16 columns at a step, and load the next step while they multiply
// this one. Otherwise all threads have the same tokens, and read memory directly, which suits
// products with few tokens. `splits` and `span` are as in gemm.cu.
#set IS_WEIGHTS = FORMAT not in ("plain", "image")
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/quads.cu" ALIGNED
#include "include/tokens.cu" TILE_TOKENS=TOKENS * (16 if STAGED else 1)
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE

constexpr u32 TOKENS = ${TOKENS}, ROWS = ${ROWS}, LANES = ${16 if STAGED else "THREADS"};
constexpr u32 TEAMS = THREADS / LANES, BLOCKS = ROWS / 4;

__device__ u32 lane() { return threadIdx.x % LANES; }
__device__ u32 team() { return threadIdx.x / LANES; }

// Four columns of four rows, a float4 for each column.
struct Block {
    float4 columns[4];

    __device__ static Block of_rows(float4 a, float4 b, float4 c, float4 d) {
        return {{{a.x, b.x, c.x, d.x}, {a.y, b.y, c.y, d.y}, {a.z, b.z, c.z, d.z}, {a.w, b.w, c.w, d.w}}};
    }

    __device__ void multiply(float4 quad, float4& sums) const {
        #pragma unroll
        for (u32 i = 0; i < 4; i++) sums = scaled_add(columns[i], element(quad, i), sums);
    }
};

// By quad of columns, then by token or row. Four adjacent threads stage the quads of one item,
// which the padding spreads over the banks.
template <u32 ITEMS>
using QuadTile = float4[4][ITEMS + 2];

__device__ u32 staged_item(u32 i) { return 64 * i + threadIdx.x / 4; }
__device__ u32 staged_quad() { return threadIdx.x % 4; }

#if IS_WEIGHTS
#include "include/weights.cu" [FORMAT]

struct Right {
    using Matrix = Weights<${FORMAT.upper()}>;
    using Tile = QuadTile<16 * ROWS>;

    Matrix weights;
    u32 first_row, columns;
    Matrix::Packed staged[BLOCKS];

    __device__ Matrix::Packed packed(u32 row, u32 column) const {
        return column < columns ? weights.load_at<ALIGNED>(weights.stored_row(first_row + row), column, columns) : Matrix::Packed{};
    }

    __device__ Block block(u32 column) const {
        const auto quad = [&](u32 r) { return Matrix::floats<ALIGNED>(packed(lane() + r * LANES, column), column); };
        return Block::of_rows(quad(0), quad(1), quad(2), quad(3));
    }

    __device__ void load(u32 first_column) {
        #pragma unroll
        for (u32 i = 0; i < BLOCKS; i++) staged[i] = packed(staged_item(i), first_column + 4 * staged_quad());
    }

    __device__ void store(Tile& tile, u32 first_column) const {
        #pragma unroll
        for (u32 i = 0; i < BLOCKS; i++) {
            tile[staged_quad()][staged_item(i)] = Matrix::floats<ALIGNED>(staged[i], first_column + 4 * staged_quad());
        }
    }

    __device__ static Block block(const Tile& tile, u32 quad, u32 i) {
        const float4* rows = &tile[quad][64 * i + lane()];
        return Block::of_rows(rows[0], rows[16], rows[32], rows[48]);
    }
};
#else
#if FORMAT == "image"
#include "include/image.cu"
#else
#include "include/plain_operand.cu"
#endif

struct Right {
    // By column, then by lane.
    using Tile = float4[16][16 * BLOCKS];

    Operand operand;
    u32 columns;
    Operand::Row rows[ROWS];
    float4 staged[BLOCKS];

    __device__ float4 across_rows(u32 i, u32 column) const {
        const auto value = [&](u32 r) { return operand(rows[4 * i + r], column); };
        return column < columns ? float4{value(0), value(1), value(2), value(3)} : float4{};
    }

    __device__ Block block(u32 column) const {
        return {{across_rows(0, column), across_rows(0, column + 1), across_rows(0, column + 2), across_rows(0, column + 3)}};
    }

    __device__ void load(u32 first_column) {
        #pragma unroll
        for (u32 i = 0; i < BLOCKS; i++) staged[i] = across_rows(i, first_column + team());
    }

    __device__ void store(Tile& tile, u32) const {
        #pragma unroll
        for (u32 i = 0; i < BLOCKS; i++) tile[team()][16 * i + lane()] = staged[i];
    }

    __device__ static Block block(const Tile& tile, u32 quad, u32 i) {
        const auto column = [&](u32 j) { return tile[4 * quad + j][16 * i + lane()]; };
        return {{column(0), column(1), column(2), column(3)}};
    }
};
#endif

#buffer const float* x
#buffer const void* w

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul(${parameters()}) {
    follow_earlier_kernels();
#include "include/strided.cu" "x"
#include "include/strided.cu" "w"
    // Blocks for different tokens of the same rows are neighbours, and share them in L2.
    const TokenTile tile = TOKENS_OF(blockIdx.x % token_tiles);
    if (tile.count == 0) return;
    const u32 split = blockIdx.x / token_tiles % splits, place = blockIdx.x / token_tiles / splits;
    const u32 row_tiles = ceil_div(w_rows, ROWS * LANES), first_row = place % row_tiles * ROWS * LANES, batch = place / row_tiles;
    const u32 begin = split * span, end = min(columns, begin + span);
#if IS_WEIGHTS
    Right right{WEIGHTS_OF(w, ${FORMAT.upper()}), first_row, columns};
#else
    Right right{OPERAND_AT(static_cast<const float*>(w) + w_offset(batch)), columns};
    #pragma unroll
    for (u32 r = 0; r < ROWS; r++) right.rows[r] = right.operand.row(min(first_row + lane() + r * LANES, w_rows - 1));
#endif
    // The rows of x that this thread loads.
    constexpr u32 LOADED = ${TOKENS // 4 if STAGED else TOKENS};
    u32 starts[LOADED];
    #pragma unroll
    for (u32 i = 0; i < LOADED; i++) starts[i] = x_offset(batch) + tile.source(${"staged_item(i)" if STAGED else "i"}) * columns;
    const auto left = [&](u32 i, u32 column) { return column < columns ? load_quad(x + starts[i] + column, columns - column) : float4{}; };
    float4 sums[TOKENS][BLOCKS] = {};

#if STAGED
    __shared__ QuadTile<TILE_TOKENS> left_tile;
    __shared__ Right::Tile right_tile;
    float4 staged[LOADED];
    const auto load = [&](u32 first_column) {
        #pragma unroll
        for (u32 i = 0; i < LOADED; i++) staged[i] = left(i, first_column + 4 * staged_quad());
        right.load(first_column);
    };
    load(begin);
    #pragma unroll 1
    for (u32 column = begin; column < end; column += 16) {
        #pragma unroll
        for (u32 i = 0; i < LOADED; i++) left_tile[staged_quad()][staged_item(i)] = staged[i];
        right.store(right_tile, column);
        __syncthreads();
        load(column + 16);
        #pragma unroll 1
        for (u32 quad = 0; quad < 4; quad++) {
            Block blocks[BLOCKS];
            #pragma unroll
            for (u32 i = 0; i < BLOCKS; i++) blocks[i] = Right::block(right_tile, quad, i);
            #pragma unroll
            for (u32 t = 0; t < TOKENS; t++) {
                if ((t == 2 || t == 4) && tile.count <= 16 * t) break;
                const float4 values = left_tile[quad][16 * t + team()];
                #pragma unroll
                for (u32 i = 0; i < BLOCKS; i++) blocks[i].multiply(values, sums[t][i]);
            }
        }
        __syncthreads();
    }
#else
    #pragma unroll 1
    for (u32 column = begin; column < end; column += 4) {
        const Block block = right.block(column);
        #pragma unroll
        for (u32 t = 0; t < TOKENS; t++) block.multiply(left(t, column), sums[t][0]);
    }
#endif

    const auto output = EPILOGUE_OF_w;
    #pragma unroll
    for (u32 t = 0; t < TOKENS; t++) {
        if (t * TEAMS + team() >= tile.count) break;
        const u32 token = (batch * tokens + tile.slot(t * TEAMS + team())) * splits + split;
        #pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            const u32 row = first_row + r * LANES + lane();
            if (row < w_rows) output.finish(token, row, element(sums[t][r / 4], r % 4));
        }
    }
}
