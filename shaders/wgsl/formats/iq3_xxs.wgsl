// IQ3_XXS: weight = d / 4 * (2 * level + 1) * sign * magnitude, from 256 rows of 4.
// Planes: eight codes; the signs, whose spare bits are the level; d.
#takes W
#include "include/codebook.wgsl" W, BEFORE=12, WIDTH=4, TOP=0

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    let codes = ${W}_pair(0u, unit);
    let signs = ${W}_word(8u, unit);
    let spares = spare_bits(signs);
    return codebook_unit(
        ${W}_magnitudes(codes.x, 0u), ${W}_magnitudes(codes.y, 0u),
        signs ^ (spares << 24u), header.d.x / 4.0, vec2(spare_nibble(spares)),
    );
}
