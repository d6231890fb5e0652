// RMS norm, or layer norm if CENTERED, and then perhaps a FUNCTION of it and of TERMS, each of
// which is whole, like x, or one value. A block owns a row, and its threads take adjacent quads.
// The passes after the first find the row in L1.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/quads.cu" ALIGNED
#include "include/workgroup.cu"
#if FUNCTION
${FUNCTION.source("cuda", "mapped")}
#endif

#buffer const float* x
#buffer const float* gamma
#buffer float* out
#if CENTERED
#buffer const float* beta
#endif
#for term, _ in TERMS
#buffer const float* ${term}
#endfor

extern "C" __global__ void __launch_bounds__(THREADS) row_norm(${parameters()}) {
    follow_earlier_kernels();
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
        float4 quad = (load_quad(x + i, left) - mean) * factor * load_quad(gamma + i, left);
#if CENTERED
        quad = quad + load_quad(beta + i, left);
#endif
#for term, whole in TERMS
#if whole
        const float4 ${term}_quad = load_quad(${term} + blockIdx.x * columns + i, left);
#else
        const float4 ${term}_quad = {*${term}, *${term}, *${term}, *${term}};
#endif
#endfor
#if FUNCTION
#for k in "xyzw"
        quad.${k} = mapped(quad.${k}${"".join(f", {term}_quad.{k}" for term, _ in TERMS)});
#endfor
#endif
        store_quad(out + i, left, quad);
    }
}
