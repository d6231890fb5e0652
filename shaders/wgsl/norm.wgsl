// RMS norm, or layer norm if CENTERED, perhaps plus a RESIDUAL.
// A workgroup owns a row, and its threads take adjacent quads.
struct Params { groups: u32, columns: u32, eps: f32 }

#include "include/entry.wgsl"
#include "include/quads.wgsl" READ = ["x", "gamma"] + ["beta"] * CENTERED + ["residual"] * RESIDUAL; WRITE = ["out"]
#include "include/workgroup.wgsl"

fn run(row: u32, thread: u32) {
    let columns = params.columns;
    let base = row * columns;

    var mean = 0.0;
#if CENTERED
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        mean += total(load_x(base + i, columns - i));
    }
    mean = workgroup_sum(mean, thread) / f32(columns);
#endif

    var squares = 0.0;
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let centered = select(vec4(0.0), load_x(base + i, columns - i) - mean, within(columns - i));
        squares += dot(centered, centered);
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(columns) + params.eps);

    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let left = columns - i;
        let scaled = (load_x(base + i, left) - mean) * factor * load_gamma(i, left);
        store_out(base + i, left, scaled${" + load_beta(i, left)" * CENTERED}${" + load_residual(base + i, left)" * RESIDUAL});
    }
}
