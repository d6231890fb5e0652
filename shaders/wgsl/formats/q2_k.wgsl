// Q2_K: weight = d * scale * q - dmin * min, in blocks of 256 with a byte of scale | min << 4
// for each 16. Planes: crumbs, those bytes, (d, dmin).
#takes W
#include "include/quantized_format.wgsl" W, BLOCK=8, HALVES=True, OFFSET=True

fn ${W}_header(unit: u32) -> Header {
    return Header(${W}_quad(8u, unit / 8u), f16_pair(${W}_word(10u, unit / 8u)));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let words = ${W}_pair(0u, unit);
    let fields = vec4<f32>((vec4(group_bytes(header.bytes, unit)) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u));
    return Unit(crumbs(words.x), crumbs(words.y), header.d.x * fields.xz, header.d.y * fields.yw);
}
