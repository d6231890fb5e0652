// Rows in any FORMAT to E4M3, with a float32 scale for each: value = scale * E4M3. Activations
// come as "f32", and get their RMS norm here if NORM. It needs sm_89.
//
// A block owns a row, and its threads take adjacent units: once to find the row's peak, and again,
// from L1, to convert. cuBLASLt wants a multiple of 16 rows, so those past the last become zeros.
#include "include/entry.cu"
#include "include/weights.cu" [FORMAT]
#include "include/prepare.cu"

using Format = ${FORMAT.upper()};
constexpr float LARGEST_E4M3 = 448;

struct alignas(least(4 * Format::QUADS, 16)) Converted { u32 quads[Format::QUADS]; };

__device__ u32 to_e4m3_pair(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

#buffer const void* w
#buffer Converted* values
#buffer float* scales

extern "C" __global__ void __launch_bounds__(THREADS) fp8_convert(${parameters()}) {
    const Weights<Format> weights{w, w_plane, w_rows};
    const FloatRows norm{nullptr, gamma, columns / 4, eps};
    const u32 row = blockIdx.x, units = columns / weights.UNIT;
    values += row * units;
    if (row >= w_rows) {
        for (u32 unit = threadIdx.x; unit < units; unit += THREADS) values[unit] = {};
        return;
    }

    float peak = 0, squares = 0;
    #pragma unroll 2
    for (u32 unit = threadIdx.x; unit < units; unit += THREADS) {
        const auto packed = weights.load(row * units + unit);
        #pragma unroll
        for (u32 quad = 0; quad < Format::QUADS; quad++) {
            const float4 plain = Format::floats(packed, unit, quad);
            squares = dot(plain, plain, squares);
            peak = Peak()(peak, peak_of(plain * norm.gain(unit * Format::QUADS + quad)));
        }
    }
    peak = across_block<Peak>(peak);
    const float factor = norm.norm_factor(squares), inverse = peak > 1e-35f ? __fdividef(LARGEST_E4M3, peak) : 0;
    if (threadIdx.x == 0) scales[row] = peak * (1 / LARGEST_E4M3) * factor;

    #pragma unroll 2
    for (u32 unit = threadIdx.x; unit < units; unit += THREADS) {
        const auto packed = weights.load(row * units + unit);
        Converted converted;
        #pragma unroll
        for (u32 quad = 0; quad < Format::QUADS; quad++) {
            const float4 v = Format::floats(packed, unit, quad) * norm.gain(unit * Format::QUADS + quad) * inverse;
            converted.quads[quad] = to_e4m3_pair(v.x, v.y) | to_e4m3_pair(v.z, v.w) << 16;
        }
        values[unit] = converted;
    }
}
