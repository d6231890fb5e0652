// IQ2_XS: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 512 rows of 8.
// Planes: four codes and the signs, whose spare bits are the codes' ninth; two levels; d.
#takes W
#include "include/codebook.wgsl" W, BEFORE=9, WIDTH=8, TOP=1, HALVES=True

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let packed = ${W}_pair(0u, unit);
    let levels = ${W}_word(8u, unit / 4u) >> (8u * (unit % 4u));
    let spares = spare_bits(packed.y);
    let tops = spare_nibble(spares);
    return codebook_unit(
        ${W}_magnitudes(packed.x, tops), ${W}_magnitudes(packed.x >> 16u, tops >> 2u),
        packed.y ^ (spares << 24u), header.d.x / 8.0, vec2(levels, levels >> 4u),
    );
}
