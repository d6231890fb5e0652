// Q5_K: Q4_K with a fifth bit. Planes: nibbles, fifth bits, 16-byte headers.
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8, OFFSET=True

fn ${W}_header(unit: u32) -> Header {
    let bytes = ${W}_quad(20u, unit / 8u);
    return Header(bytes, f16_pair(bytes.x));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let bits = ${W}_word(16u, unit);
    let scales = k_scales(header, unit);
    return Unit(
        low_nibbles(nibbles) | (low_bits(bits) << vec4(4u)),
        high_nibbles(nibbles) | (high_bits(bits) << vec4(4u)),
        scales.xx,
        scales.yy,
    );
}
