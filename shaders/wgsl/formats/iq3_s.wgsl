// IQ3_S: weight = d * (2 * level + 1) * sign * magnitude, from 512 rows of 4.
// Planes: eight codes; the signs; the codes' ninth bits and the level; d.
#takes W
#include "include/codebook.wgsl" W, BEFORE=14, WIDTH=4, TOP=1

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let codes = ${W}_pair(0u, unit);
    let rest = ${W}_word(12u, unit / 2u) >> (16u * (unit % 2u));
    return codebook_unit(
        ${W}_magnitudes(codes.x, rest), ${W}_magnitudes(codes.y, rest >> 4u),
        ${W}_word(8u, unit), header.d.x, vec2(rest >> 8u),
    );
}
