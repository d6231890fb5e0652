// IQ4_XS: weight = d * scale * level[q], in blocks of 256. Planes: nibbles, int8 scales, d.
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(${W}_pair(16u, unit / 8u), 0u, 0u), vec2(${W}_f16(17u, unit / 8u), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let scale = signed_byte(select(header.bytes.x, header.bytes.y, (unit & 4u) != 0u), unit % 4u);
    return Unit(iq4_levels(nibbles), iq4_levels(nibbles >> vec4(4u)), vec2(header.d.x * scale), vec2(0.0));
}
