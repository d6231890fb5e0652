// Declares the matrix W in FORMAT, which the file in formats/ decodes. That file defines `header`
// and `decode`, and includes quantized_format.wgsl or float_format.wgsl for the rest.
#takes W, FORMAT
var<storage, read> ${W}: array<vec4<u32>>;

// Item `index` of a plane that follows planes of `before` bytes per 32 weights.
fn ${W}_quad(before: u32, index: u32) -> vec4<u32> {
    return ${W}[params.${W}_plane / 16u * before + index];
}
fn ${W}_word(before: u32, index: u32) -> u32 {
    return ${W}[params.${W}_plane / 16u * before + index / 4u][index % 4u];
}
fn ${W}_pair(before: u32, index: u32) -> vec2<u32> {
    return vec2(${W}_word(before, 2u * index), ${W}_word(before, 2u * index + 1u));
}
fn ${W}_half(before: u32, index: u32) -> u32 {
    return (${W}_word(before, index / 2u) >> (16u * (index % 2u))) & 0xffffu;
}
fn ${W}_f16(before: u32, index: u32) -> f32 {
    return f16_pair(${W}_half(before, index)).x;
}

#from trueno.quant.described import DESCRIBED
#if FORMAT in DESCRIBED
#include "formats/described.wgsl" W, FORMAT
#else
#include "formats/${FORMAT}.wgsl" W
#endif

// The four weights from `at`, which is a multiple of 4, as floats.
fn ${W}_aligned(at: u32) -> vec4<f32> {
    let unit = at / (4u * ${W}_QUADS);
    return ${W}_floats(${W}_decode(${W}_header(unit), unit), at / 4u % ${W}_QUADS);
}

// The same from anywhere, with zeros after the `left` that remain in the row.
fn ${W}_unaligned(at: u32, left: u32) -> vec4<f32> {
    var quad = vec4(0.0);
    #pragma unroll
    for (var i = 0u; i < 4u; i++) {
        if left > i { quad[i] = ${W}_aligned((at + i) / 4u * 4u)[(at + i) % 4u]; }
    }
    return quad;
}
