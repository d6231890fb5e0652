// What the parts of the runtime share. It is all global state: Python runs one launch at a time.
#pragma once

#include "kernel.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#pragma GCC visibility push(hidden)
namespace sim {

constexpr u32 max_threads = 1024, all_lanes = ~0u;

// These four structures are mirrored in runtime.py.
struct Range {
    u32 begin, end;
};
struct Launch {
    void (*entry)(u8 *parameters);
    u8 *parameters;
    const u64 *module_variables;
    const Range *shared_ranges;  // one per static variable, then the dynamic part
    Dim grid, block;
    u32 parameter_size, shared_range_count, local_size, site_count, seed;
    bool counting, trap_uninitialized;
    bool is_dependent;  // whether it may start before the launch before it has ended
};
struct Fault {
    char kind[64], detail[192];
    u64 address;  // of a global access, or 0
    u32 site;
    Dim block, thread;
};
struct Count {  // what one instruction did to one granule, or to shared memory (address 0)
    u64 address, executions, sectors, conflicts;
    u32 site, is_store;
};

struct Thread : Position {
    u32 id;
    void *stack_pointer;  // null until the thread first waits
    enum { running, at_barrier, at_collective, at_active_mask, exited } state;
    u32 site, mask;  // where it waits, and for which lanes
    u32 *operands;   // what it brings to a collective, and where the results go
    void (*combine)(Thread *lanes, u32 members, const void *argument);
    const void *argument;
    u32 met_at, synced_at;  // `now` at its last collective, and at its last __syncwarp
    bool has_copies;
    bool is_early;  // whether earlier kernels may still be running beside it
};

extern Launch launch;
extern Thread threads[max_threads];
extern u32 thread_count;

// A clock that ticks at each synchronization, and its reading at two of them.
extern u32 now, block_started_at, barrier_passed_at;

inline Thread &self() { return *static_cast<Thread *>(position); }

#define FOR_LANES(lane, mask) \
    for (u32 rest = mask, lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

// scheduler.cpp
[[noreturn]] __attribute__((cold, format(printf, 4, 5))) void fail(const Thread &thread, u32 site,
                                                                   const char *kind,
                                                                   const char *format, ...);
extern Fault fault;
// Waits for the lanes of `mask`, then has one of them run `combine` for all.
void meet(u32 mask, u32 site, u32 *operands, decltype(Thread::combine) combine,
          const void *argument = nullptr);

// memory.cpp
constexpr u32 granule_bits = 16;
constexpr u64 arena_size = 1ul << 42;
void *reserve(u64 size);  // zeros, which take memory only once they are touched
extern const char *const access_names[];
u64 granule_of(u64 address);
void prepare_local_memory();
void clear_local_memory();

// overlap.cpp
void prepare_overlap();
void note_access(u64 address, Access access, u32 site);
void finish_overlap();

// shared.cpp
void prepare_shared_memory();
void clear_shared_memory();
void finish_copies();

// counters.cpp
void prepare_counters();
void record(bool is_shared, u64 address, u32 size, Access access, u32 site);
void tally(u32 warp);

}  // namespace sim
#pragma GCC visibility pop
