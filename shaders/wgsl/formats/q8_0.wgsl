// Q8_0: weight = d * q. Planes: the first 16 bytes, the last 16, d.
#takes W
#include "include/quantized_format.wgsl" W

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(32u, unit), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    return Unit(${W}_quad(0u, unit), ${W}_quad(16u, unit), header.d.xx, vec2(0.0));
}
