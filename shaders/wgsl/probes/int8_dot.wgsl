// Alone, added up and with a constant, since drivers have an instruction or a rewrite for each.
#include "probes/buffers.wgsl"

fn run(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    let product = dot4I8Packed(x[i], x[i ^ 1u]);
    out[i][0] = bitcast<u32>(product);
    out[i][1] = bitcast<u32>(product + dot4I8Packed(x[i], x[i]));
    out[i][2] = bitcast<u32>(dot4I8Packed(x[i], 0x01010101u));
}
