// Softmax, or its LOG, along rows. A workgroup owns a row, and its threads take adjacent quads.

#include "include/entry.wgsl"
#include "include/quads.wgsl" "x", ALIGNED
#include "include/quads.wgsl" "out", ALIGNED, WRITTEN=True
#include "include/workgroup.wgsl"

fn run(row: u32, thread: u32) {
    let columns = params.columns;
    let base = row * columns;

    var peaks = vec4(LOWEST);
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        peaks = max(peaks, select(peaks, load_x(base + i, columns - i), in_row(columns - i)));
    }
    let peak = workgroup_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), thread);

    var sums = vec4(0.0);
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        sums += select(vec4(0.0), exp(load_x(base + i, columns - i) - peak), in_row(columns - i));
    }
    let sum = workgroup_sum(total(sums), thread);

    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let shifted = load_x(base + i, columns - i) - peak;
        store_out(base + i, columns - i, ${"shifted - log(sum)" if LOG else "exp(shifted) / sum"});
    }
}
