// Vulkan promises f64 no more accuracy than f32, so this asks for the very bits of each result.
#include "probes/buffers.wgsl"
#include "include/doubles.wgsl"

fn store(i: u32, column: u32, value: f64) {
    let word = bitcast<i64>(value);
    out[i][column] = u32(word >> 32u);
    out[i][column + 1u] = u32(word);
}

fn run(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    let a = f64(x[i]);
    let b = f64(x[i ^ 1u] | 1u);
    store(i, 0u, a * b);
    store(i, 2u, a / b);
    store(i, 4u, sqrt(a));
    store(i, 6u, round_double(a * 0.5lf) + floor(b * -4.25lf));
}
