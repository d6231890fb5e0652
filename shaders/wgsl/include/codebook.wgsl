// What IQ2 and IQ3 share: blocks of 256, whose d is the plane after BEFORE bytes per group, and
// then a codebook with rows of WIDTH magnitudes.
#takes W, BEFORE, WIDTH, TOP, HALVES=False
#include "include/quantized_format.wgsl" W, BLOCK=8, HALVES=HALVES

fn ${W}_header(unit: u32) -> Header {
    return Header(vec4(0u), vec2(${W}_f16(${BEFORE}u, unit / 8u), 0.0));
}

// The 16 magnitudes whose rows have their low bytes in `codes`, and TOP bits more each in `tops`.
fn ${W}_magnitudes(codes: u32, tops: u32) -> vec4<u32> {
    let first = params.${W}_plane / ${4 * WIDTH}u;
    return vec4(
#for i in range(16 // WIDTH)
        ${W}_${"pair" if WIDTH == 8 else "word"}(${BEFORE}u, first + ((codes >> ${8 * i}u) & 255u) + (((tops >> ${TOP * i}u) & ${2**TOP - 1}u) << 8u)),
#endfor
    );
}
