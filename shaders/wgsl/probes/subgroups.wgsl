// The operations that kernels may use, and that a subgroup is a run of consecutive threads.
#include "probes/buffers.wgsl" WITH_SUBGROUP_SIZE=True

fn run(group: u32, thread: u32, size: u32) {
    let i = group * THREADS + thread;
    let word = x[i] & 0xffffu;
    let value = f32(word);
    out[i][0] = size;
    out[i][1] = subgroupAdd(word);
    out[i][2] = u32(subgroupAdd(value));
    out[i][3] = u32(subgroupMax(value));
    out[i][4] = u32(subgroupShuffleXor(value, 2u));
    out[i][5] = subgroupShuffle(word, size - 1u - thread % size);
    out[i][6] = subgroupBroadcastFirst(word);
}
