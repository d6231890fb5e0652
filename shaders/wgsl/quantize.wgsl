// Activations to int8, after an RMS norm if NORM. A workgroup owns a token, and a thread takes a
// group of 32, which is one 128-byte line. include/int8.wgsl has the layout.

var<storage, read_write> x_values: array<vec4<u32>>;
var<storage, read_write> x_scales: array<vec2<f32>>;

#include "include/entry.wgsl"
#include "include/int8.wgsl"
#include "include/prepare.wgsl"

fn run(token: u32, thread: u32) {
    let groups = params.columns / 32u;
    var squares = 0.0;
    for (var group = thread; group < groups; group += THREADS) {
        let packed = quantized(token, 8u * groups, group, &squares);
        x_values[2u * token * groups + group] = packed.low;
        x_values[(2u * token + 1u) * groups + group] = packed.high;
        x_scales[token * groups + group] = vec2(packed.scale, packed.sum);
    }
#if NORM
    let factor = norm_factor(squares, 8u * groups, thread);
    for (var group = thread; group < groups; group += THREADS) {
        x_scales[token * groups + group] *= factor;
    }
#endif
}
