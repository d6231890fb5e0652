// Brings KEYS keys or values at a time from the cache to the shared memory of attention_mma.cu, as
// f16. Each warp copies from one page of a step, so a thread looks up one page for each step.
//
// From sm_80, an f16 cache is copied with `cp.async`. Otherwise the octets wait in registers, which
// is also where q8_0 is converted.
#set IS_ASYNC = CACHE == "f16" and ARCHITECTURE >= 80
#if IS_ASYNC
#include "include/copy_async.cu"
#elif CACHE == "q8_0"
__device__ uint4 as_f16(Loaded octet) { return as_f16(widened(octet)); }
#else
__device__ uint4 as_f16(Loaded octet) { return octet; }
#endif

constexpr u32 PAGES = KEYS / PAGE;
// The threads that copy one page. Warps that are left over copy nothing.
constexpr u32 COPIERS = THREADS / WARP / PAGES * WARP;

// The first key of this thread's page, within a step.
__device__ u32 my_page_start() { return threadIdx.x / COPIERS * PAGE; }
__device__ bool is_copier() { return THREADS == PAGES * COPIERS || threadIdx.x < PAGES * COPIERS; }

// In either tile, the same octet of eight adjacent keys covers all banks, as `ldmatrix` wants.
// Items are numbered as they lie in a page.
struct KeyTile {
    static constexpr u32 PAGE_OCTETS = PAGE * OCTETS;
    uint4 octets[PAGES][OCTETS][PAGE];

    __device__ uint4& at(u32 key, u32 octet) { return octets[key / PAGE][octet][key % PAGE]; }
    __device__ static u32 slot_of(u32 item) { return item % PAGE; }
    __device__ static u32 octet_of(u32 item) { return item / PAGE; }
    __device__ static const Stored& stored(Page page, u32 slot, u32 octet) { return page.stored_key(slot, octet); }
    __device__ static Loaded loaded(Page page, u32 slot, u32 octet) { return page.key(slot, octet); }
};

struct ValueTile {
    static constexpr u32 PAGE_OCTETS = PAGE * VALUE_OCTETS;
    uint4 octets[KEYS][VALUE_OCTETS + 1];

    __device__ uint4& at(u32 key, u32 octet) { return octets[key][octet]; }
    __device__ static u32 slot_of(u32 item) { return ${"item % PAGE" if LATENT else "item / VALUE_OCTETS"}; }
    __device__ static u32 octet_of(u32 item) { return ${"item / PAGE" if LATENT else "item % VALUE_OCTETS"}; }
    __device__ static const Stored& stored(Page page, u32 slot, u32 octet) { return page.stored_value(slot, octet); }
    __device__ static Loaded loaded(Page page, u32 slot, u32 octet) { return page.value(slot, octet); }
};

// The number of this thread's page in the step from `first_key`, or 0 if no query sees that page.
__device__ int look_up_page(const Block& block, u32 first_key, Range range) {
    const u32 first = first_key + my_page_start();
    const bool is_needed = is_copier() && range.overlaps({first, first + PAGE});
    return is_needed ? block.source.cache.page_number(block.tile.sequence, first) : 0;
}

// A copy is started, and then finished, after which a barrier shows it to the other threads.
// Keys outside `range` become zeros: what a recycled page holds there must not reach a sum.
template <class Target>
struct PageCopy {
    static constexpr u32 COPIES = ceil_div(Target::PAGE_OCTETS, COPIERS);
    Target& tile;

    template <class Visit>
    __device__ static void for_each(Visit visit) {
        #pragma unroll
        for (u32 i = 0; i < COPIES; i++) {
            const u32 item = i * COPIERS + threadIdx.x % COPIERS;
            if (is_copier() && item < Target::PAGE_OCTETS) visit(i, Target::slot_of(item), Target::octet_of(item));
        }
    }

#if IS_ASYNC
    __device__ void start(Page page, u32 first_key, Range range) {
        for_each([&](u32, u32 slot, u32 octet) {
            const u32 key = my_page_start() + slot;
            copy_async<16>(&tile.at(key, octet), &Target::stored(page, slot, octet), range.has(first_key + key));
        });
        commit_copies();
    }

    __device__ void finish() { wait_for_copies<0>(); }
#else
    Loaded waiting[COPIES];

    __device__ void start(Page page, u32 first_key, Range range) {
        for_each([&](u32 i, u32 slot, u32 octet) {
            waiting[i] = range.has(first_key + my_page_start() + slot) ? Target::loaded(page, slot, octet) : Loaded{};
        });
    }

    __device__ void finish() {
        for_each([&](u32 i, u32 slot, u32 octet) { tile.at(my_page_start() + slot, octet) = as_f16(waiting[i]); });
    }
#endif
};
