// What the float formats share: a unit is 16 bytes as they are, with no header.
#takes W, QUADS
const ${W}_QUADS = ${QUADS}u;  // weights in a unit, in fours
const ${W}_BLOCK = 1u;

fn ${W}_header(unit: u32) -> Header {
    return Header();
}

fn ${W}_decode(header: Header, unit: u32) -> Unit {
    return Unit(${W}[unit], vec4(0u), vec2(0.0), vec2(0.0));
}
