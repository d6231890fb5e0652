// Reads a buffer once, in 16-byte loads: the limit that benchmarks hold the other kernels against.
// A workgroup takes THREADS * LOADS consecutive loads, and each thread writes the sum of its own.
// With ADJACENT the threads take turns; otherwise each has a run to itself. It walks STREAMS parts
// of its share side by side, as a GEMV walks rows.
#set STEP = THREADS if ADJACENT else 1
#set IN_FLIGHT = 8

var<storage, read> x: array<vec4<u32>>;
var<storage, read_write> out: array<u32>;

#include "include/entry.wgsl"

fn run(group: u32, thread: u32) {
    let first = group * ${THREADS * LOADS}u + thread * ${1 if ADJACENT else LOADS}u;
    var sum = vec4<u32>();
    for (var load = 0u; load < ${LOADS // STREAMS}u; load += ${IN_FLIGHT // STREAMS}u) {
        let index = first + load * ${STEP}u;
#for ahead in range(IN_FLIGHT)
        sum += x[index + ${(ahead // STREAMS + ahead % STREAMS * (LOADS // STREAMS)) * STEP}u];
#endfor
    }
    out[group * THREADS + thread] = sum.x + sum.y + sum.z + sum.w;
}
