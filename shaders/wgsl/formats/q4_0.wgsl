// Q4_0: weight = d * (q - 8). Planes: nibbles, d.
#takes W
#include "include/quantized_format.wgsl" W

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(16u, unit), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    return Unit(
        low_nibbles(nibbles) << vec4(4u),
        nibbles & vec4(0xf0f0f0f0u),
        vec2(header.d.x / 16.0),
        vec2(0.0),
    );
}
