// F16: eight weights in a unit.
#takes W
#include "include/float_format.wgsl" W, QUADS=2

fn ${W}_floats(unit: Unit, quad: u32) -> vec4<f32> {
    let pair = select(unit.low.xy, unit.low.zw, quad == 1u);
    return vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
}
