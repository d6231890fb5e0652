// Activations to FORMAT, f16 or bf16, after an RMS norm if NORM: value = scale * that. A token's
// scale is a power of two that brings its peak to 2^14, so that f16 neither overflows nor goes
// subnormal, times the norm's factor. A block owns a token, and reads it twice, from L1.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/prepare.cu"
#include "include/f16.cu"

#if FORMAT == "f16"
__device__ u32 narrowed(float low, float high) { return to_f16_pair(low, high); }
#else
// From sm_80, as are the tensor cores that take it.
__device__ u32 narrowed(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#endif

#buffer const float4* x
#buffer uint2* x_values
#buffer float* x_scales

extern "C" __global__ void __launch_bounds__(THREADS) narrow(${parameters()}) {
    let_next_kernel_start();
    const FloatRows rows{x, gamma, columns / 4, eps};
    if (STARTS_EARLY && blockIdx.x == 0) rows.prefetch_gains();
    wait_for_earlier_kernels();
    const u32 token = blockIdx.x;
    float peak = 0;
    for (u32 quad = threadIdx.x; quad < rows.quads; quad += THREADS) peak = Peak()(peak, peak_of(rows(token, quad)));
    const u32 exponent = min(max(__float_as_uint(across_block<Peak>(peak)) >> 23, 15u), 254u);
    const float factor = rows.norm_factor(rows.squares(token));
    if (threadIdx.x == 0) x_scales[token] = __uint_as_float((exponent - 14) << 23) * factor;
    for (u32 quad = threadIdx.x; quad < rows.quads; quad += THREADS) {
        const float4 v = rows(token, quad) * __uint_as_float((268 - exponent) << 23);
        x_values[token * rows.quads + quad] = {narrowed(v.x, v.y), narrowed(v.z, v.w)};
    }
}
