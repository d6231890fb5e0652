// Softmax, or its LOG, along rows. A block owns a row, and its threads take adjacent quads.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/quads.cu" ALIGNED
#include "include/workgroup.cu"

__device__ float4 exponentials(float4 x) { return {expf(x.x), expf(x.y), expf(x.z), expf(x.w)}; }

#buffer const float* x
#buffer float* out

extern "C" __global__ void __launch_bounds__(THREADS) softmax(${parameters()}) {
    follow_earlier_kernels();
    x += blockIdx.x * columns;
    out += blockIdx.x * columns;
    const auto quad_at = [=](u32 i) { return load_quad(x + i, columns - i, negative_infinity()); };

    float peak = LOWEST;
    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) {
        const float4 quad = quad_at(i);
        peak = fmaxf(peak, fmaxf(fmaxf(quad.x, quad.y), fmaxf(quad.z, quad.w)));
    }
    peak = across_block<Max>(peak);

    float4 sums = {};
    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) sums = sums + exponentials(quad_at(i) - peak);
    const float sum = across_block<Sum>(total(sums));

    #pragma unroll 4
    for (u32 i = 4 * threadIdx.x; i < columns; i += 4 * THREADS) {
        const float4 shifted = quad_at(i) - peak;
        store_quad(out + i, columns - i, ${"shifted - logf(sum)" if LOG else "exponentials(shifted) * (1 / sum)"});
    }
}
