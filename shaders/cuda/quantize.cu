// Activations to int8, after an RMS norm if NORM. A block owns a token, and eight lanes take a
// group of 32. include/int8.cu has the layout.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/prepare.cu"

#buffer const float4* x
#buffer uint4* x_values
#buffer float2* x_scales

extern "C" __global__ void __launch_bounds__(THREADS) quantize(${parameters()}) {
    let_next_kernel_start();
    const FloatRows rows{x, gamma, columns / 4, eps};
    if (STARTS_EARLY && blockIdx.x == 0) rows.prefetch_gains();
    wait_for_earlier_kernels();
    const u32 token = blockIdx.x, groups = columns / 32;
    float2* scales = x_scales + token * groups;
    const float squares = quantize_token<4, true>(rows, token, x_values + 2 * token * groups, scales, groups);
#if NORM
    // Its barrier also lets each thread see the scales that others wrote.
    const float factor = rows.norm_factor(squares);
    for (u32 group = threadIdx.x; group < groups; group += THREADS) {
        scales[group] = {scales[group].x * factor, scales[group].y * factor};
    }
#endif
}
