// Q3_K: weight = d * scale * (q - 4), in blocks of 256 with a scale for each 16.
// Planes: crumbs, third bits, int8 scales, d.
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8, HALVES=True

fn ${W}_header(unit: u32) -> Header {
    return Header(${W}_quad(12u, unit / 8u), vec2(${W}_f16(14u, unit / 8u), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let low = ${W}_pair(0u, unit);
    let bits = ${W}_word(8u, unit);
    let scales = group_bytes(header.bytes, unit);
    return Unit(
        (crumbs(low.x) << vec4(5u)) | (low_bits(bits) << vec4(7u)),
        (crumbs(low.y) << vec4(5u)) | (high_bits(bits) << vec4(7u)),
        header.d.x / 32.0 * vec2(signed_byte(scales, 0u), signed_byte(scales, 1u)),
        vec2(0.0),
    );
}
