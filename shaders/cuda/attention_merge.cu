// Combines the stretches of a split context, and if SINKS, a head's sink: one more stretch, whose
// value is zero. `partial` holds each stretch's own attention, then a quad that starts with its
// peak score and its weight relative to that. A stretch with no keys has a weight of 0, and
// nothing else. A thread makes one quad of a head.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/quads.cu" ALIGNED

// The kernel is all latency, so the loads of this many stretches are in flight together.
constexpr u32 BATCH = 16;

#buffer const float* partial
#buffer float* out
#if SINKS
#buffer const float* sinks
#endif

extern "C" __global__ void __launch_bounds__(THREADS) attention_merge(${parameters()}) {
    follow_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    const u32 quads = ceil_div(head_dim, 4), head = index / quads, column = index % quads * 4, stride = head_dim + 4;
    partial += head * splits * stride;

    float4 sum = {};
#if SINKS
    float peak = fmaxf(sinks[head % heads], LOWEST), weight_sum = __expf(sinks[head % heads] - peak);
#else
    float peak = LOWEST, weight_sum = 0;
#endif
    #pragma unroll 1
    for (u32 first = 0; first < splits; first += BATCH) {
        float4 found[BATCH], values[BATCH];
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            found[i] = first + i < splits ? load_quad(partial + (first + i) * stride + head_dim, 2) : float4{LOWEST};
        }
        const float old_peak = peak;
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            values[i] = found[i].y != 0 ? load_quad(partial + (first + i) * stride + column, head_dim - column) : float4{};
            peak = fmaxf(peak, found[i].x);
        }
        const float rescale = __expf(old_peak - peak);
        sum = sum * rescale;
        weight_sum *= rescale;
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const float weight = found[i].y * __expf(found[i].x - peak);
            sum = scaled_add(values[i], weight, sum);
            weight_sum += weight;
        }
    }
    store_quad(out + head * head_dim + column, head_dim - column, sum * __fdividef(1, fmaxf(weight_sum, 1)));
}
