// Programmatic dependent launch, from sm_90. A kernel that includes this may start while the kernels
// before it are still running, which hides its launch and the first loads of its weights.
//
// It calls let_next_kernel_start() first. Until it has called wait_for_earlier_kernels(), it may
// prefetch, but must neither read nor write global memory. Include this right after entry.cu.
#if "dependent_launch" in FEATURES
constexpr bool STARTS_EARLY = true;

// Both of these promise that memory stays unchanged while the kernel runs. That is no longer true,
// and the compiler would take it as leave to move a load above the wait.
#define __restrict__
#define __ldg(address) (*(address))

// The next kernel starts once every block of this one has got here, and only where there is room.
__device__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
constexpr bool STARTS_EARLY = false;

__device__ void let_next_kernel_start() {}
__device__ void wait_for_earlier_kernels() {}
#endif

// The first line of a kernel that has nothing to prefetch.
__device__ void follow_earlier_kernels() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}
