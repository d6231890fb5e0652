// The operands in global memory. At each step, a thread fetches one group of a few lines of each,
// and four adjacent threads fetch a whole line. In x, and in rows of 16-bit floats, a group's halves
// lie half a row apart. Groups past the end of a row repeat its last weights, and have an x of zeros.
#takes INT8
#include "include/int8.cu"
#include "include/int8_dot.cu"

#buffer const void* w
#buffer const uint4* x_values
#if INT8
// For each group, its scale and its sum.
#buffer const float2* x_scales
using Scale = float2;
using Packed = Format::Packed;
constexpr bool IS_INT8 = true, HAS_HALVES = Format::HALVES, HAS_OFFSETS = Format::OFFSET;
constexpr int GROUP_COLUMNS = 32;
#else
// For each token.
#buffer const float* x_scales
using Scale = float;
struct Packed { uint4 low, high; };
constexpr bool IS_INT8 = false, HAS_HALVES = false, HAS_OFFSETS = false;
constexpr int GROUP_COLUMNS = 16;
#endif

constexpr int LINES_AT_ONCE = THREADS / DEPTH;
constexpr int WEIGHT_LINES = ROWS / LINES_AT_ONCE, TOKEN_LINES = ceil_div(TOKENS, LINES_AT_ONCE);
constexpr int PREFETCHED_STEPS = 4;

struct Source {
    Weights<Format> weights;
    const uint4* x_values;
    const Scale* x_scales;
    int groups;
    // Where this thread's lines begin, in groups.
    int w_starts[WEIGHT_LINES], x_starts[TOKEN_LINES];

    __device__ static int depth() { return threadIdx.x % DEPTH; }
    __device__ static int line(int i) { return threadIdx.x / DEPTH + i * LINES_AT_ONCE; }
    __device__ static bool fetches_tokens() { return TOKENS >= LINES_AT_ONCE || line(0) < TOKENS; }

    __device__ Source(Weights<Format> weights, const uint4* x_values, const Scale* x_scales, u32 columns, u32 first_row, TokenTile tile)
        : weights(weights), x_values(x_values), x_scales(x_scales), groups(columns / GROUP_COLUMNS) {
        #pragma unroll
        for (int i = 0; i < WEIGHT_LINES; i++) w_starts[i] = kept(weights.stored_row(first_row + row_in_line(line(i))) * groups);
        #pragma unroll
        for (int i = 0; i < TOKEN_LINES; i++) x_starts[i] = kept(tile.source(line(i)) * groups);
    }

    __device__ bool has_group(int step) const { return step * DEPTH + depth() < groups; }
    __device__ int group(int step) const { return min(step * DEPTH + depth(), groups - 1); }

    __device__ const uint4* x_half(int i, int step, int half) const { return x_values + (2 * x_starts[i] + half * groups + group(step)); }
    __device__ const float2* x_scale_and_sum(int i, int step) const {
        return reinterpret_cast<const float2*>(x_scales) + (x_starts[i] + group(step));
    }

    template <class Reader>
    __device__ Packed read_weights(Reader reader, int i, int step) const {
        auto planes = weights.planes(reader);
#if INT8
        return Format::load(planes, w_starts[i] + group(step));
#else
        const int low = 2 * w_starts[i] + group(step);
        return {planes.quad(0, low), planes.quad(0, low + groups)};
#endif
    }

    __device__ void prefetch_weights(Piece piece) const {
        #pragma unroll 1
        for (int step = piece.first_step; step < min(piece.first_step + PREFETCHED_STEPS, piece.end_step); step++) {
            #pragma unroll
            for (int i = 0; i < WEIGHT_LINES; i++) read_weights(GlobalReader<PREFETCHED>{}, i, step);
        }
    }

    __device__ void decode(const Packed& packed, int i, int step, WeightTile& tile) const {
        Line& target = tile.lines[line(i)];
#if INT8
        const Unit unit = Format::decode(packed, group(step));
        target.halves[depth()][0] = unit.low;
        target.halves[depth()][1] = unit.high;
        of_group(target.scales, depth()) = unit.scale.x;
        if (HAS_HALVES) of_group(tile.high_scales[line(i)], depth()) = unit.scale.y;
        if (HAS_OFFSETS) of_group(tile.per_sum[line(i)], depth()) = -unit.offset.y;
        if (HAS_OFFSETS && HAS_HALVES) of_group(tile.per_low_sum[line(i)], depth()) = unit.offset.y - unit.offset.x;
#else
        target.halves[depth()][0] = packed.low;
        target.halves[depth()][1] = packed.high;
#endif
    }

    // quantize.cu sums whole groups, which is not enough where each half has its own offset.
    __device__ static void sum_low_halves(const TokenLines& x, WeightTile& tile) {
        if (!HAS_OFFSETS || !HAS_HALVES || !fetches_tokens()) return;
        #pragma unroll
        for (int i = 0; i < TOKEN_LINES; i++) {
            const Line& token = x.lines[line(i)];
            const int sum = dot16({ONES, ONES, ONES, ONES}, token.halves[depth()][0]);
            of_group(tile.low_sums[line(i)], depth()) = of_group(token.scales, depth()) * sum;
        }
    }
};
