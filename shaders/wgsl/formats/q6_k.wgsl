// Q6_K: weight = d * scale * (q - 32), in blocks of 256 with a scale for each 16.
// Planes: nibbles, top crumbs, int8 scales, d.
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8, HALVES=True

fn ${W}_header(unit: u32) -> Header {
    return Header(${W}_quad(24u, unit / 8u), vec2(${W}_f16(26u, unit / 8u), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    let top = ${W}_pair(16u, unit);
    let scales = group_bytes(header.bytes, unit);
    return Unit(
        (low_nibbles(nibbles) << vec4(2u)) | (crumbs(top.x) << vec4(6u)),
        (high_nibbles(nibbles) << vec4(2u)) | (crumbs(top.y) << vec4(6u)),
        header.d.x / 4.0 * vec2(signed_byte(scales, 0u), signed_byte(scales, 1u)),
        vec2(0.0),
    );
}
