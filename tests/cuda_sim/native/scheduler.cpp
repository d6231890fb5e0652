// Runs a grid: one block at a time, its threads as fibers that give way only when they must wait.
// A thread that ends hands its stack to the next one, so kernels that never wait never switch.
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

// Saves the caller's registers and stack pointer in `*from`, and resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void **from, void *to);
asm(R"(
    .pushsection .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace sim {

Position *position;
Dim ntid, ctaid, nctaid;
u32 dynamic_smem_size;
const u64 *module_variables;

Launch launch;
Thread threads[max_threads];
u32 thread_count, now, block_started_at, barrier_passed_at;
Fault fault;

namespace {

// Not a power of two, or the tops of all stacks would fight over the same cache sets.
constexpr u64 stack_size = (256 << 10) + 320;
alignas(64) u8 stacks[max_threads + 1][stack_size];
u32 stacks_used;
void *host_stack, *abandoned_stack;

Thread *order[max_threads];  // this launch's shuffle of the block
Thread *ready[max_threads];  // last in, first out: a warp stays in cache until a barrier
u32 ready_count, live_count;

struct Warp {
    u32 live, waiting, barrier_site;
} warps[max_threads / 32];
constexpr u32 no_site = ~0u;
struct Barrier {
    u32 arrivals, votes;
} filling, released;

u64 random_state;
u32 random_below(u32 limit) {
    random_state = random_state * 6364136223846793005ul + 1442695040888963407ul;
    return (random_state >> 32) * limit >> 32;
}

void wake(Thread &thread) {
    thread.state = Thread::running;
    ready[ready_count++] = &thread;
}

void tally_block() {
    if (launch.counting)
        for (u32 warp = 0; warp * 32 < thread_count; warp++) tally(warp);
}

void release_barrier() {
    tally_block();
    barrier_passed_at = ++now;
    released = filling;
    filling = {};
    for (u32 warp = 0; warp * 32 < thread_count; warp++) warps[warp].barrier_site = no_site;
    for (u32 i = 0; i < thread_count; i++)
        if (order[i]->state == Thread::at_barrier) wake(*order[i]);
}

// Completes the collective that `thread` waits in, if every live lane that it names is there.
void try_collective(Thread &thread) {
    Warp &warp = warps[thread.warpid];
    u32 members = thread.mask & warp.live;
    if (members & ~warp.waiting) return;
    Thread *lanes = &thread - thread.laneid;
    FOR_LANES(lane, members) {
        // Before sm_70 the lanes must be at the very same instruction; __syncwarp has no data.
        bool same = lanes[lane].site == thread.site || (!lanes[lane].combine && !thread.combine);
        if (!same || lanes[lane].mask != thread.mask) return;
    }
    if (thread.combine) thread.combine(lanes, members, thread.argument);
    if (launch.counting && members == warp.live) tally(thread.warpid);
    warp.waiting &= ~members;
    now++;
    u32 first = random_below(32);
    FOR_LANES(turn, members >> first | members << (-first & 31)) {
        Thread &lane = lanes[(turn + first) % 32];
        lane.met_at = now;
        if (!thread.combine) lane.synced_at = now;
        wake(lane);
    }
}

// Nothing can run. Lanes that asked who is active now have their answer; otherwise it is a hang.
void resolve_stall() {
    for (Thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->state != Thread::at_active_mask) continue;
        Thread *lanes = thread - thread->laneid;
        u32 active = 0;
        FOR_LANES(lane, warps[thread->warpid].live)
            if (lanes[lane].state == Thread::at_active_mask && lanes[lane].site == thread->site)
                active |= 1u << lane;
        FOR_LANES(lane, active) {
            lanes[lane].mask = active;
            wake(lanes[lane]);
        }
    }
    if (ready_count) return;
    Thread *stuck = threads;
    while (stuck->state != Thread::at_collective) stuck++;
    fail(*stuck, stuck->site, "divergent warp",
         "some lanes of mask 0x%08x never reach this instruction with that mask", stuck->mask);
}

Thread &next_thread() {
    if (UNLIKELY(!ready_count)) resolve_stall();
    position = ready[--ready_count];
    return self();
}

void retire(Thread &thread) {
    if (UNLIKELY(thread.has_copies)) finish_copies();
    thread.state = Thread::exited;
    Warp &warp = warps[thread.warpid];
    warp.live &= ~(1u << thread.laneid);
    live_count--;
    // The others do not wait for a thread that has exited.
    FOR_LANES(lane, warp.waiting)
        if (warp.waiting >> lane & 1) try_collective(threads[thread.warpid * 32 + lane]);
    if (filling.arrivals && filling.arrivals == live_count) release_barrier();
}

[[noreturn]] void abandon_stack_for(void *stack) {
    switch_stack(&abandoned_stack, stack);
    __builtin_unreachable();
}

[[noreturn]] void run_threads() {
    do {
        if (launch.local_size) clear_local_memory();
        self().is_early = launch.is_dependent;
        launch.entry(launch.parameters);
        retire(self());
    } while (live_count && !next_thread().stack_pointer);
    abandon_stack_for(live_count ? self().stack_pointer : host_stack);
}

// A stack on which switch_stack pops six registers and "returns" into run_threads.
void *new_stack() {
    void **top = reinterpret_cast<void **>(stacks[stacks_used++] + stack_size);
    top[-2] = reinterpret_cast<void *>(run_threads);
    return top - 8;
}

void give_way() {
    Thread &thread = self(), &next = next_thread();
    if (&next != &thread)
        switch_stack(&thread.stack_pointer, next.stack_pointer ? next.stack_pointer : new_stack());
}

void run_block() {
    block_started_at = barrier_passed_at = ++now;
    clear_shared_memory();
    filling = {};
    stacks_used = ready_count = 0;
    live_count = thread_count;
    for (u32 first = 0; first < thread_count; first += 32) {
        u32 lanes = thread_count - first;
        warps[first / 32] = {lanes >= 32 ? all_lanes : (1u << lanes) - 1, 0, no_site};
    }
    for (u32 i = 0, at = random_below(thread_count); i < thread_count; i++) {
        order[at]->stack_pointer = nullptr;
        wake(*order[at]);
        if (++at == thread_count) at = 0;
    }
    next_thread();
    switch_stack(&host_stack, new_stack());
    tally_block();
}

Dim unflatten(u64 index, Dim size) {
    return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)};
}

void prepare_threads() {
    thread_count = ntid.x * ntid.y * ntid.z;
    for (u32 id = 0; id < thread_count; id++) {
        threads[id] = {{unflatten(id, ntid), id % 32, id / 32}, id};
        u32 place = random_below(id + 1);
        order[id] = order[place];
        order[place] = &threads[id];
    }
}

}  // namespace

void fail(const Thread &thread, u32 site, const char *kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.detail, sizeof fault.detail, format, arguments);
    va_end(arguments);
    snprintf(fault.kind, sizeof fault.kind, "%s", kind);
    fault.site = site;
    fault.block = ctaid;
    fault.thread = thread.tid;
    abandon_stack_for(host_stack);
}

void exit_thread() {
    retire(self());
    if (!live_count) abandon_stack_for(host_stack);
    abandon_stack_for(next_thread().stack_pointer ? self().stack_pointer : new_stack());
}

void trap(u32 site) { fail(self(), site, "trap", "the kernel aborted"); }

void assertion_failed(u64 message, u32 line, u32 site) {
    fail(self(), site, "failed assertion", "%s, on line %u", global_at(message, 1, load, site),
         line);
}

u32 barrier(bool vote, u32 site) {
    Thread &thread = self();
    u32 &warp_site = warps[thread.warpid].barrier_site;
    if (warp_site != no_site && warp_site != site)
        fail(thread, site, "divergent barrier", "lanes of one warp wait at different barriers");
    warp_site = site;
    thread.state = Thread::at_barrier;
    filling.votes += vote;
    if (++filling.arrivals == live_count) release_barrier();
    give_way();
    return released.votes;
}

u32 barrier_arrivals() { return released.arrivals; }

u32 active_mask(u32 site) {
    self().state = Thread::at_active_mask;
    self().site = site;
    give_way();
    return self().mask;
}

void meet(u32 mask, u32 site, u32 *operands, decltype(Thread::combine) combine,
          const void *argument) {
    Thread &thread = self();
    if (UNLIKELY(!(mask >> thread.laneid & 1)))
        fail(thread, site, "divergent warp", "lane %u is not in its mask 0x%08x", thread.laneid,
             mask);
    thread.state = Thread::at_collective;
    thread.site = site;
    thread.mask = mask;
    thread.operands = operands;
    thread.combine = combine;
    thread.argument = argument;
    warps[thread.warpid].waiting |= 1u << thread.laneid;
    try_collective(thread);
    give_way();
}

// Returns the fault that stopped the kernel, or null.
EXPORT const Fault *sim_launch(const Launch *request) {
    launch = *request;
    ntid = launch.block;
    nctaid = launch.grid;
    module_variables = launch.module_variables;
    random_state = launch.seed;
    now = 0;
    fault = {};
    prepare_threads();
    prepare_local_memory();
    prepare_shared_memory();
    prepare_counters();
    prepare_overlap();

    constexpr u32 flush_subnormals = 0x9fc0;
    u32 host_mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(flush_subnormals);
    // Stepping by a prime larger than any grid axis visits every block once, out of order.
    u64 blocks = u64(nctaid.x) * nctaid.y * nctaid.z, step = 2654435761u % blocks;
    for (u64 i = 0, block = random_below(~0u) % blocks; i < blocks && !*fault.kind; i++) {
        ctaid = unflatten(block, nctaid);
        run_block();
        block = (block + step) % blocks;
    }
    __builtin_ia32_ldmxcsr(host_mode);
    finish_overlap();
    return *fault.kind ? &fault : nullptr;
}

}  // namespace sim
