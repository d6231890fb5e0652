// Programmatic dependent launch, at its worst.
//
// A dependent kernel may start as soon as the kernel before it allows, and that one may itself
// have started early. Until a thread has executed `griddepcontrol.wait`, all of those may still be
// running. Kernels run one at a time here, so each granule of memory remembers the launches that
// last read and wrote it, and an access is judged from that record.
#include <stdio.h>

#include "runtime.h"

namespace sim {
namespace {

// Launches are numbered from 1.
u32 this_launch;
u32 oldest_running;  // the first launch that may not have ended when this one starts
bool any_thread_waited, released_before_waiting;

struct LastLaunches {
    u32 latest, before_that;

    void add_this_launch() {
        if (latest == this_launch) return;
        before_that = latest;
        latest = this_launch;
    }
    bool may_be_running() const {
        return (latest == this_launch ? before_that : latest) >= oldest_running;
    }
};
struct GranuleUse {
    LastLaunches readers, writers;
} *uses;

[[noreturn]] void too_early(u64 address, const char *mine, const char *theirs, u32 site) {
    fault.address = address;
    fail(self(), site, "race with an earlier kernel", "%s of memory that it may still %s", mine,
         theirs);
}

}  // namespace

void prepare_overlap() {
    if (!uses)
        uses = static_cast<GranuleUse *>(reserve((arena_size >> granule_bits) * sizeof *uses));
    const u32 previous = this_launch++;
    if (!launch.is_dependent || !previous)
        oldest_running = this_launch;
    else if (!released_before_waiting)
        oldest_running = previous;
    // Otherwise, what could run beside the previous launch can run beside this one too.
    any_thread_waited = released_before_waiting = false;
}

void note_access(u64 address, Access access, u32 site) {
    GranuleUse &use = uses[granule_of(address)];
    if (UNLIKELY(self().is_early)) {
        const char *mine = access == load ? "a load before the wait" : "a store before the wait";
        if (use.writers.may_be_running()) too_early(address, mine, "write", site);
        if (access != load && use.readers.may_be_running()) too_early(address, mine, "read", site);
    }
    (access == load ? use.readers : use.writers).add_this_launch();
}

// Such a load promises that nothing writes its memory while the kernel runs, so ptxas is free to
// move it above the wait.
u8 *read_only_at(u64 address, u32 size, Access access, u32 site) {
    u8 *bytes = global_at(address, size, access, site);
    if (UNLIKELY(launch.is_dependent) && uses[granule_of(address)].writers.may_be_running())
        too_early(address, "a read-only load, which no wait holds back,", "write", site);
    return bytes;
}

void wait_for_earlier_grids() {
    self().is_early = false;
    any_thread_waited = true;
}

void launch_dependents() { released_before_waiting |= self().is_early; }

// A kernel waits only for the one before it. If that one never waited, nothing says that the
// kernels before both have ended.
void finish_overlap() {
    if (!launch.is_dependent || any_thread_waited || *fault.kind) return;
    snprintf(fault.kind, sizeof fault.kind, "missing griddepcontrol.wait");
    snprintf(fault.detail, sizeof fault.detail, "it may start early, and no thread of it waits");
}

}  // namespace sim
