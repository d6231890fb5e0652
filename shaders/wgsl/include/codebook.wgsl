// What IQ2 and IQ3 share: blocks of 256, whose d is the plane after BEFORE bytes per group, and
// then a codebook with rows of WIDTH magnitudes.
#takes W, BEFORE, WIDTH, TOP, HALVES=False
#include "include/quantized_format.wgsl" W, BLOCK=8, HALVES=HALVES

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(${BEFORE}u, unit / 8u), 0.0));
}

// The 16 magnitudes whose rows have their low bytes in `codes`, and TOP bits more each in `tops`.
fn ${W}_magnitudes(codes: u32, tops: u32) -> vec4<u32> {
    const WIDTH = ${WIDTH}u;
    const TOP = ${TOP}u;
    var rows: vec4<u32>;
    #pragma unroll
    for (var i = 0u; i < 16u / WIDTH; i++) {
        let number = ((codes >> (8u * i)) & 255u) + (((tops >> (TOP * i)) & ((1u << TOP) - 1u)) << 8u);
        // The plane of d has 2 bytes for 8 groups.
        rows[i] = params.${W}_plane / (4u * WIDTH) + number;
    }
    const BEFORE = ${BEFORE}u;
#if WIDTH == 8
    return vec4(${W}_pair(BEFORE, rows.x), ${W}_pair(BEFORE, rows.y));
#else
    return vec4(${W}_word(BEFORE, rows.x), ${W}_word(BEFORE, rows.y), ${W}_word(BEFORE, rows.z), ${W}_word(BEFORE, rows.w));
#endif
}
