// x @ W.T for many tokens: packed weights by int8 activations, or f16 or bf16 by their own type.
//
// A block makes a tile of 128 rows by 128 tokens, four groups at a step. A group is 32 bytes in two
// halves, which lie half a row apart in x. A warp owns 32 rows, and 16 tokens of each chunk of 32,
// so that a short tile skips the chunks that it lacks. include/multiply.cu does the arithmetic.
//
// Shared memory has two tiles. At each step, one holds x. The weights are decoded into the other,
// and taken from there into registers, after which `cp.async` brings the next x into it while the
// warps multiply. The next weights wait in registers. Without MMA, x is copied in the plain way.
//
// Where there are too few tiles to fill the card, `splits` blocks take `span` columns each, and
// finish.cu adds up their results.
#set INT8 = FORMAT not in ("f16", "bf16")
#include "include/entry.cu"
#include "include/weights.cu" [FORMAT]
#include "include/tokens.cu" TILE_TOKENS=128
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE
#include "include/int8.cu"

using Format = ${FORMAT.upper()};
constexpr u32 TILE = 128, DEPTH = 4, CHUNKS = 4;
constexpr u32 GROUP_COLUMNS = ${32 if INT8 else 16};

// A step's groups of one row or token. A token's scales also spread adjacent lines over the banks.
// In the tile of weights, their place has the last bits of that token's sums.
struct Line {
    uint4 halves[DEPTH][2];
    float4 x_scales;
};
constexpr int LINE = sizeof(Line) / sizeof(uint4);

// Hides where a value comes from, so that it stays in a register and is not computed at each step.
__device__ int kept(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A float for each group of a step, of each line.
using Factors = float4[TILE];

union Shared {
    struct {
        Line lines[2][TILE];
        // Of each half, where a format's halves differ.
        Factors w_scales[2], w_offsets[2], x_sums[2];
    };
    float results[TILE / 2][TILE + 4];
};

#include "include/multiply.cu" INT8

// A thread stages one group of two lines of either operand. Groups past the end repeat the last
// weights, and have an x of zeros.
struct Stage {
    Weights<Format> weights;
    const uint4* x_values;
    const ${"float2" if INT8 else "float"}* x_scales;
    u32 groups, end;
    // Where the lines begin, in groups.
    int w_starts[2], x_starts[2];
    Format::Packed packed[2][${1 if INT8 else 2}];
    float2 x_pairs[2];
    // Where its first group goes in a tile, in 16 bytes, and that token's scale, in floats.
    int place = kept(line(0) * LINE + 2 * depth()), scale_place = kept(4 * (line(0) * LINE + 2 * DEPTH) + depth());

    __device__ static u32 depth() { return threadIdx.x % DEPTH; }
    __device__ static u32 line(u32 i) { return i * TILE / 2 + threadIdx.x / DEPTH; }
    __device__ static float& mine(Factors& factors, u32 i) { return reinterpret_cast<float*>(factors)[i * THREADS + threadIdx.x]; }
    __device__ bool exists(u32 first_group) const { return first_group + depth() < end; }
    __device__ int group(u32 first_group) const { return min(first_group + depth(), end - 1); }

    __device__ void load(u32 first_group) {
        #pragma unroll
        for (u32 i = 0; i < 2; i++) {
#if INT8
            packed[i][0] = weights.load(w_starts[i] + group(first_group));
            x_pairs[i] = exists(first_group) ? x_scales[x_starts[i] + group(first_group)] : float2{};
#else
            packed[i][0] = weights.load(2 * w_starts[i] + group(first_group));
            packed[i][1] = weights.load(2 * w_starts[i] + group(first_group) + groups);
#endif
        }
    }

    // The groups of x that this thread copied must have arrived.
    __device__ void store(Shared& shared, Line* w_tile, Line* x_tile, u32 first_group) const {
        #pragma unroll
        for (u32 i = 0; i < 2; i++) {
            const int at = place + i * TILE / 2 * LINE;
            uint4* halves = w_tile->halves[0] + at;
#if INT8
            const Unit unit = Format::decode(packed[i][0], group(first_group));
            halves[0] = unit.low;
            halves[1] = unit.high;
            reinterpret_cast<float*>(x_tile)[scale_place + 4 * i * TILE / 2 * LINE] = x_pairs[i].x;
            float sums[2] = {x_pairs[i].y};
            if (Format::OFFSET && Format::HALVES) {
                sums[0] = x_pairs[i].x * dot16({ONES, ONES, ONES, ONES}, (x_tile->halves[0] + at)[0]);
                sums[1] = x_pairs[i].y - sums[0];
            }
#if MMA
            if (Format::OFFSET && !Format::HALVES) reinterpret_cast<u32*>(w_tile)[scale_place + 4 * i * TILE / 2 * LINE] =
                rounded_bf16_pair(-sums[0], rest_of(-sums[0]));
#endif
            #pragma unroll
            for (u32 half = 0; half <= Format::HALVES; half++) {
                mine(shared.w_scales[half], i) = half ? unit.scale.y : unit.scale.x;
                if (Format::OFFSET) mine(shared.w_offsets[half], i) = as_factor(half ? unit.offset.y : unit.offset.x);
                if (Format::OFFSET) mine(shared.x_sums[half], i) = as_factor(-sums[half]);
            }
#else
            halves[0] = packed[i][0];
            halves[1] = packed[i][1];
#endif
        }
    }

    __device__ void copy_tokens(Line* tile, u32 first_group) const {
        #pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const uint4* from = x_values + (2 * x_starts[i / 2] + group(first_group)) + i % 2 * groups;
            uint4* to = tile->halves[0] + place + (i / 2 * TILE / 2 * LINE + i % 2);
            ${"copy_async(to, from, exists(first_group));" if MMA else "*to = exists(first_group) ? *from : uint4();"}
        }
    }
};

#buffer const void* w
#buffer const uint4* x_values
#buffer const ${"float2" if INT8 else "float"}* x_scales

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(${parameters()}) {
    __shared__ Shared shared;
    // Blocks for different tokens of the same rows are neighbours, and share them in L2.
    const TokenTile tile = TOKENS_OF(blockIdx.x % token_tiles);
    if (tile.count == 0) return;
    const u32 split = blockIdx.x / token_tiles % splits, first_row = blockIdx.x / token_tiles / splits * TILE;
    const u32 begin = split * span / GROUP_COLUMNS, end = min(columns, (split + 1) * span) / GROUP_COLUMNS;
    Stage stage{WEIGHTS_OF(w, ${FORMAT.upper()}), x_values, x_scales, columns / GROUP_COLUMNS, end};
    #pragma unroll
    for (u32 i = 0; i < 2; i++) {
        stage.w_starts[i] = kept(stage.weights.stored_row(first_row + stage.line(i)) * stage.groups);
        stage.x_starts[i] = kept(tile.source(stage.line(i)) * stage.groups);
    }

    const Part part;
    Sums sums[CHUNKS] = {};
    Line *x_tile = shared.lines[0], *w_tile = shared.lines[1];
    stage.load(begin);
#if MMA
    stage.copy_tokens(x_tile, begin);
#endif
    #pragma unroll 1
    for (u32 group = begin; group < end; group += DEPTH) {
        ${"wait_for_copies();" if MMA else "stage.copy_tokens(x_tile, group);"}
        stage.store(shared, w_tile, x_tile, group);
        __syncthreads();
        const bool goes_on = group + DEPTH < end;
        if (goes_on) stage.load(group + DEPTH);
        Rows rows(w_tile, part);
#if MMA
        __syncthreads();
        if (goes_on) stage.copy_tokens(w_tile, group + DEPTH);
#endif
        rows.multiply(shared, x_tile, part, tile.count, sums);
        __syncthreads();
#if MMA
        Line* const emptied = x_tile;
        x_tile = w_tile;
        w_tile = emptied;
#endif
    }

    // The sums pass through shared memory, half at a time, from where the stores coalesce.
    const auto output = EPILOGUE_OF_w;
    const u32 row = threadIdx.x % TILE;
    #pragma unroll
    for (u32 first = 0; first < TILE; first += TILE / 2) {
        if (first >= tile.count) break;
        #pragma unroll
        for (u32 i = 0; i < 32; i++) {
            const u32 chunk = i / 16, r = i / 4 % 4, t = i % 4;
            shared.results[part.token(chunk, t)][part.row(r)] = sums[first / 32 + chunk].at(r, t);
        }
        __syncthreads();
        #pragma unroll 4
        for (u32 t = first + threadIdx.x / TILE; t < min(first + TILE / 2, tile.count); t += THREADS / TILE) {
            const float sum = shared.results[t - first][row]${"" if INT8 else " * x_scales[tile.source(t)]"};
            if (first_row + row < w_rows) output.finish(tile.slot(t) * splits + split, first_row + row, sum);
        }
        __syncthreads();
    }
}
