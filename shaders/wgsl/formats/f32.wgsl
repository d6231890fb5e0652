// F32: four weights in a unit.
#takes W
#include "include/float_format.wgsl" W, QUADS=1

fn ${W}_floats(unit: Unit, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(unit.low);
}
