// IQ4_NL: weight = d * level[q]. Planes: nibbles, d.
#takes W
#include "include/quantized_format.wgsl" W

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(16u, unit), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    return Unit(iq4_levels(nibbles), iq4_levels(nibbles >> vec4(4u)), header.d.xx, vec2(0.0));
}
