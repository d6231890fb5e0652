// RMS norm, or layer norm if CENTERED, perhaps plus a RESIDUAL. A block owns a row, and its
// threads take adjacent quads. The passes after the first find the row in L1.
#include "include/entry.cu"
#include "include/quads.cu"
#include "include/workgroup.cu"

extern "C" __global__ void __launch_bounds__(THREADS) row_norm(
    const float* __restrict__ x, const float* __restrict__ gamma,
#if CENTERED
    const float* __restrict__ beta,
#endif
#if RESIDUAL
    const float* __restrict__ residual,
#endif
    float* __restrict__ out, u32 columns, float eps
) {
    x += blockIdx.x * columns;
    out += blockIdx.x * columns;

    float mean = 0;
#if CENTERED
    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) mean += total(load_quad(x + i, columns - i));
    mean = across_block<Sum, 1>(mean) / columns;
#endif

    float squares = 0;
    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) {
        const float4 centered = load_quad(x + i, columns - i, mean) - mean;
        squares = dot(centered, centered, squares);
    }
    const float factor = rsqrtf(across_block<Sum>(squares) / columns + eps);

    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) {
        const u32 left = columns - i;
        const float4 scaled = (load_quad(x + i, left) - mean) * factor * load_quad(gamma + i, left);
        store_quad(out + i, left, scaled${" + load_quad(beta + i, left)" * CENTERED}${" + load_quad(residual + blockIdx.x * columns + i, left)" * RESIDUAL});
    }
}
