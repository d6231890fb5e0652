// Global, local and generic addresses.
//
// Global memory is one huge reservation cut into 64 KiB granules. An allocation starts on a
// granule and is followed by an unused one, so a bounds check is one table lookup. Addresses are
// never reused, so a stale pointer always faults.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

namespace sim {

const char *const access_names[] = {"load", "store", "atomic"};

namespace {

constexpr u64 granule = 1ul << granule_bits;
u64 arena, arena_used = granule;
u64 *allocation_end;  // by granule; 0 where nothing is allocated
u8 *local_memory;

u64 whole_granules(u64 size) { return (size + granule - 1) & -granule; }

void set_end(u64 address, u64 size, u64 end) {
    for (u64 at = address; at < address + size; at += granule)
        allocation_end[granule_of(at)] = end;
}

[[noreturn]] void reject(const char *space, u64 address, u32 size, Access access, u32 site) {
    fail(self(), site, address % size ? "misaligned address" : "out-of-bounds access",
         "%u-byte %s %s at 0x%lx", size, space, access_names[access], address);
}

}  // namespace

void *reserve(u64 size) {
    void *start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? nullptr : start;
}

u64 granule_of(u64 address) { return (address - arena) >> granule_bits; }

// Returns memory full of NaNs, of every float width, or 0 if there is no room.
EXPORT u64 sim_allocate(u64 size) {
    if (!arena) {
        allocation_end = static_cast<u64 *>(reserve((arena_size >> granule_bits) * sizeof(u64)));
        arena = whole_granules(u64(reserve(arena_size + granule)));
    }
    if (!arena || !allocation_end || arena_used + size + 2 * granule > arena_size) return 0;
    u64 address = arena + arena_used;
    arena_used += whole_granules(size) + granule;
    set_end(address, size, address + size);
    memset(reinterpret_cast<void *>(address), 0xff, size);
    return address;
}

EXPORT void sim_free(u64 address, u64 size) {
    set_end(address, size, 0);
    madvise(reinterpret_cast<void *>(address), whole_granules(size), MADV_DONTNEED);
}

u8 *global_at(u64 address, u32 size, Access access, u32 site) {
    u64 offset = address - arena;
    if (UNLIKELY(!arena || offset >= arena_size || address & (size - 1) ||
                 address + size > allocation_end[offset >> granule_bits])) {
        fault.address = address;
        reject("global", address, size, access, site);
    }
    note_access(address, access, site);
    if (UNLIKELY(launch.counting)) record(false, address, size, access, site);
    return reinterpret_cast<u8 *>(address);
}

void prepare_local_memory() {
    local_memory =
        static_cast<u8 *>(realloc(local_memory, u64(thread_count) * launch.local_size + 1));
}

void clear_local_memory() {
    memset(local_memory + self().id * launch.local_size, 0xff, launch.local_size);
}

u8 *local_at(u64 address, u32 size, Access access, u32 site) {
    if (UNLIKELY(address >= window_size || address + size > launch.local_size ||
                 address & (size - 1)))
        reject("local", address, size, access, site);
    return local_memory + self().id * launch.local_size + address;
}

u8 *generic_at(u64 address, u32 size, Access access, u32 site) {
    if (address - shared_window < window_size)
        return shared_at(address - shared_window, size, access, site);
    if (address - local_window < window_size)
        return local_at(address - local_window, size, access, site);
    if (address - u64(launch.parameters) < launch.parameter_size && access == load)
        return reinterpret_cast<u8 *>(address);
    return global_at(address, size, access, site);
}

}  // namespace sim
