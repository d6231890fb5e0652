// IQ2_S: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 1,024 rows of 8.
// Planes: four codes and the signs; the codes' top crumbs and two levels; d.
#takes W
#include "include/codebook.wgsl" W, BEFORE=10, WIDTH=8, TOP=2, HALVES=True

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let packed = ${W}_pair(0u, unit);
    let rest = ${W}_word(8u, unit / 2u) >> (16u * (unit % 2u));
    return codebook_unit(
        ${W}_magnitudes(packed.x, rest), ${W}_magnitudes(packed.x >> 16u, rest >> 4u),
        packed.y, header.d.x / 8.0, vec2(rest >> 8u, rest >> 12u),
    );
}
