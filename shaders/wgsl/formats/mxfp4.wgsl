// MXFP4: weight = 2^(e - 128) * level[q]. Planes: nibbles, e.
#takes W
#include "include/quantized_format.wgsl" W

fn ${W}_header(unit: u32) -> Header {
    let e = (${W}_word(16u, unit / 4u) >> (8u * (unit % 4u))) & 255u;
    // The two least scales are subnormal float32, and count as zero.
    return Header(vec4(0u), vec2(bitcast<f32>((max(e, 1u) - 1u) << 23u), 0.0));
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let nibbles = ${W}_quad(0u, unit);
    return Unit(fp4_levels(nibbles), fp4_levels(nibbles >> vec4(4u)), header.d.xx, vec2(0.0));
}
