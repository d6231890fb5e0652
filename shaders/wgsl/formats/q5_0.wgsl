// Q5_0: weight = d * (q - 16). Planes: nibbles, fifth bits, d.
#takes W
#include "include/quantized_format.wgsl" W

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(20u, unit), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let bits = ${W}_word(16u, unit);
    return Unit(
        (low_nibbles(nibbles) << vec4(3u)) | (low_bits(bits) << vec4(7u)),
        (high_nibbles(nibbles) << vec4(3u)) | (high_bits(bits) << vec4(7u)),
        vec2(header.d.x / 8.0),
        vec2(0.0),
    );
}
