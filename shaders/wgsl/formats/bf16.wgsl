// BF16: eight weights in a unit, each the top half of a float32.
#takes W
#include "include/float_format.wgsl" W, QUADS=2

fn ${W}_floats(unit: Unit, quad: u32) -> vec4<f32> {
    let pair = select(unit.low.xy, unit.low.zw, quad == 1u);
    return bitcast<vec4<f32>>((pair.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}
