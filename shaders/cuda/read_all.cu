// Reads a buffer once, in 16-byte loads: the limit that benchmarks hold the other kernels against.
// A block takes THREADS * LOADS consecutive loads, and each thread writes the sum of its own.
// With ADJACENT the threads take turns; otherwise each has a run to itself.
#include "include/entry.cu"

#buffer const uint4* x
#buffer u32* out

extern "C" __global__ void __launch_bounds__(THREADS) read_all(${parameters()}) {
    x += blockIdx.x * ${THREADS * LOADS} + threadIdx.x * ${1 if ADJACENT else LOADS};
    u32 sum = 0;
#pragma unroll 8
    for (u32 load = 0; load < ${LOADS}; ++load) {
        const uint4 words = x[load * ${THREADS if ADJACENT else 1}];
        sum += words.x + words.y + words.z + words.w;
    }
    out[blockIdx.x * THREADS + threadIdx.x] = sum;
}
