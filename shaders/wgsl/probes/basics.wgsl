// What every kernel needs: buffers, shared memory and a barrier.
#include "probes/buffers.wgsl"

var<workgroup> words: array<u32, THREADS>;

fn run(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    words[thread] = x[i];
    workgroupBarrier();
    out[i][0] = words[THREADS - 1u - thread];
}
