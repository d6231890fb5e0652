// Conversions, arithmetic and shared memory, on values for which f16 is exact.
enable f16;
#include "probes/buffers.wgsl"

var<workgroup> pairs: array<vec2<f16>, THREADS>;

fn run(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    let pair = vec2<f16>(vec2(f32(x[i] & 31u), f32(x[i] >> 27u)) - 16.0);
    pairs[thread] = pair;
    workgroupBarrier();
    let result = vec2<f32>(pair * pairs[thread ^ 1u] + pair.yx);
    out[i][0] = bitcast<u32>(i32(result.x));
    out[i][1] = bitcast<u32>(i32(result.y));
}
