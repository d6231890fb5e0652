// Q5_1: weight = d * q + m. Planes: nibbles, fifth bits, (d, m).
#takes W
#include "include/quantized_format.wgsl" W, OFFSET=True

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), f16_pair(${W}_word(20u, unit)));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let bits = ${W}_word(16u, unit);
    return Unit(
        low_nibbles(nibbles) | (low_bits(bits) << vec4(4u)),
        high_nibbles(nibbles) | (high_bits(bits) << vec4(4u)),
        header.d.xx,
        -header.d.yy,
    );
}
