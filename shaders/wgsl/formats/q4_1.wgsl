// Q4_1: weight = d * q + m. Planes: nibbles, (d, m).
#takes W
#include "include/quantized_format.wgsl" W, OFFSET=True

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), f16_pair(${W}_word(16u, unit)));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    return Unit(low_nibbles(nibbles), high_nibbles(nibbles), header.d.xx, -header.d.yy);
}
