// Chooses the `choices` largest of each token's logits, and gives them softmax weights.
// A block owns a token. Each thread ranks OWNED experts, by counting those that beat them.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/workgroup.cu"

constexpr u32 OWNED = ${OWNED};

// Integers that sort as the floats do. A NaN is the largest, and so reaches the weights.
__device__ int key_of(float logit) {
    const int magnitude = __float_as_int(logit) & 0x7fffffff;
    return __float_as_int(logit) < 0 && magnitude <= 0x7f800000 ? -magnitude : magnitude;
}

#buffer const float* logits
#buffer int* ids
#buffer float* shares

extern "C" __global__ void __launch_bounds__(THREADS) route(${parameters()}) {
    follow_earlier_kernels();
    __shared__ int keys[OWNED * THREADS];
    float mine[OWNED], peak = LOWEST;
    #pragma unroll
    for (u32 i = 0; i < OWNED; i++) {
        mine[i] = logits[blockIdx.x * experts + min(i * THREADS + threadIdx.x, experts - 1)];
        keys[i * THREADS + threadIdx.x] = key_of(mine[i]);
        peak = fmaxf(peak, mine[i]);
    }
    // Its barrier also lets each thread see the others' keys.
    peak = across_block<Max>(peak);

    u32 ranks[OWNED] = {};
    #pragma unroll 4
    for (u32 other = 0; other < experts; other++) {
        #pragma unroll
        for (u32 i = 0; i < OWNED; i++) {
            ranks[i] += keys[other] > key_of(mine[i]) - (other < i * THREADS + threadIdx.x);
        }
    }

    float sum = 0;
    #pragma unroll
    for (u32 i = 0; i < OWNED; i++) {
        mine[i] = expf(mine[i] - peak);
        if (i * THREADS + threadIdx.x < experts && (ranks[i] < choices || !normalize)) sum += mine[i];
    }
    sum = across_block<Sum>(sum);
    #pragma unroll
    for (u32 i = 0; i < OWNED; i++) {
        const u32 expert = i * THREADS + threadIdx.x;
        if (expert >= experts || ranks[i] >= choices) continue;
        ids[blockIdx.x * choices + ranks[i]] = expert;
        shares[blockIdx.x * choices + ranks[i]] = mine[i] / sum;
    }
}
