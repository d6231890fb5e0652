// What the quantized formats share: a unit is a group of 32 weights.
#takes W, BLOCK=1, HALVES=False, OFFSET=False
const ${W}_QUADS = 8u;                          // weights in a unit, in fours
const ${W}_BLOCK = ${BLOCK}u;                   // units that share a header
const ${W}_HALVES = ${str(HALVES).lower()};     // whether scales differ by half
const ${W}_OFFSET = ${str(OFFSET).lower()};     // whether there are offsets

fn ${W}_floats(unit: Unit, quad: u32) -> vec4<f32> {
    let upper = quad >= 4u;
    let word = select(unit.low, unit.high, upper)[quad % 4u];
    let scale = select(unit.scale.x, unit.scale.y, upper);
    return scale * vec4<f32>(unpack4xI8(word)) - select(unit.offset.x, unit.offset.y, upper);
}
