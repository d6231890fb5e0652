// y = x * weights, for a dependent launch. `variant` says where it waits for the kernel before it.
enum Variant { SOUND, READS_EARLY, WRITES_EARLY, READS_AS_CONSTANT, NEVER_WAITS, RELEASES_LATE };

__device__ void wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ void release() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

extern "C" __global__ void scale(const float *x, const float *weights, float *y, int variant) {
    if (variant == NEVER_WAITS) return;
    const int i = threadIdx.x;
    if (variant != RELEASES_LATE) release();
    const float weight = weights[i];
    float value = variant == READS_EARLY ? x[i] : 0;
    if (variant == WRITES_EARLY) y[i] = 0;
    wait();
    release();
    if (variant != READS_EARLY) value = variant == READS_AS_CONSTANT ? __ldg(x + i) : x[i];
    y[i] = value * weight;
}
