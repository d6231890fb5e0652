// Products, quotients, shifts and comparisons of integers that need all 64 bits.
#include "probes/buffers.wgsl"

fn run(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    let wide = (i64(i32(x[i])) << 32u) | i64(u64(x[i ^ 1u]));
    let product = wide * i64(u64(x[i]));
    let quotient = wide / i64((x[i ^ 1u] >> 8u) + 1u);
    out[i][0] = u32(product >> 32u);
    out[i][1] = u32(product);
    out[i][2] = u32(quotient >> 32u);
    out[i][3] = u32(quotient);
    out[i][4] = u32(product < wide);
}
