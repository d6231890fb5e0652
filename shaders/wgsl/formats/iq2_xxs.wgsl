// IQ2_XXS: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 256 rows of 8.
// Planes: four codes and the signs, whose spare bits are the level; d.
#takes W
#include "include/codebook.wgsl" W, BEFORE=8, WIDTH=8, TOP=0

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let packed = ${W}_pair(0u, unit);
    let spares = spare_bits(packed.y);
    return codebook_unit(
        ${W}_magnitudes(packed.x, 0u), ${W}_magnitudes(packed.x >> 16u, 0u),
        packed.y ^ (spares << 24u), header.d.x / 8.0, vec2(spare_nibble(spares)),
    );
}
