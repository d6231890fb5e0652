// Copies from global to shared memory that bypass the registers, from sm_80.

// Starts a copy of 4, 8 or 16 bytes, or else of as many zeros.
template <u32 BYTES>
__device__ void copy_async(void* shared, const void* global, bool exists = true) {
    const u32 to = __cvta_generic_to_shared(shared), size = exists ? BYTES : 0;
    const size_t from = __cvta_generic_to_global(global);
    if constexpr (BYTES == 16) {
        // Only this size can bypass L1 too.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(size) : "memory");
    }
}

// Makes one batch of the copies that this thread has started since its last call.
__device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last BATCHES_LEFT batches. Other threads see them after a barrier.
template <u32 BATCHES_LEFT>
__device__ void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(BATCHES_LEFT) : "memory"); }
