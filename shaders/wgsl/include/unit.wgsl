// What all weight formats decode to, and the pieces that their decoders share.
// `trueno/quant/planes.py` describes the planes, and the order of nibbles, crumbs and bits.

// A group of 32 weights as int8, in two halves of 16: weight = scale * int8 - offset.
// A float format puts its 16 bytes in `low`, and ignores the rest.
struct Unit { low: vec4<u32>, high: vec4<u32>, scale: vec2<f32>, offset: vec2<f32> }

// The scales of a block, loaded once for all its groups.
struct Header { bytes: vec4<u32>, d: vec2<f32> }

// Some drivers flush subnormal f16, and real models have such scales.
fn f16_pair(word: u32) -> vec2<f32> {
    let halves = vec2(word, word >> 16u);
    let signs = select(vec2(0x1p-24f), vec2(-0x1p-24f), (halves & vec2(0x8000u)) != vec2(0u));
    let subnormal = vec2<f32>(halves & vec2(0x3ffu)) * signs;
    return select(unpack2x16float(word), subnormal, (halves & vec2(0x7c00u)) == vec2(0u));
}

fn low_nibbles(words: vec4<u32>) -> vec4<u32> { return words & vec4(0x0f0f0f0fu); }
fn high_nibbles(words: vec4<u32>) -> vec4<u32> { return (words >> vec4(4u)) & vec4(0x0f0f0f0fu); }
fn crumbs(word: u32) -> vec4<u32> { return (vec4(word) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u); }
fn low_bits(word: u32) -> vec4<u32> { return (vec4(word) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x01010101u); }
fn high_bits(word: u32) -> vec4<u32> { return low_bits(word >> 4u); }

fn signed_byte(word: u32, byte: u32) -> f32 {
    return f32(i32(word << (24u - 8u * byte)) >> 24u);
}

// The two bytes that a group has in a block's 16, in the low half of the result.
fn group_bytes(bytes: vec4<u32>, group: u32) -> u32 {
    let pair = select(bytes.xy, bytes.zw, (group & 4u) != 0u);
    return select(pair.x, pair.y, (group & 2u) != 0u) >> (16u * (group & 1u));
}

// The scale and the offset of a group of Q4_K or Q5_K.
fn k_scales(header: Header, group: u32) -> vec2<f32> {
    let byte = select(header.bytes.y, header.bytes.z, (group & 4u) != 0u) >> (8u * (group & 3u));
    let nibble = header.bytes.w >> (4u * (group & 7u));
    return header.d * vec2(f32(byte & 63u), f32(((byte >> 6u) & 3u) | ((nibble & 15u) << 2u)));
}

// For the low nibble of each byte, its item in a table of 16 bytes.
fn look_up(nibbles: vec4<u32>, table: vec4<u32>) -> vec4<u32> {
    var levels = vec4(0u);
    #pragma unroll
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let index = nibbles >> vec4(shift);
        let upper = (index & vec4(4u)) != vec4(0u);
        let first_eight = select(table.xxxx, table.yyyy, upper);
        let last_eight = select(table.zzzz, table.wwww, upper);
        let word = select(first_eight, last_eight, (index & vec4(8u)) != vec4(0u));
        levels |= ((word >> ((index & vec4(3u)) * 8u)) & vec4(0xffu)) << vec4(shift);
    }
    return levels;
}

// IQ4's nibbles index the int8 levels -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
fn iq4_levels(nibbles: vec4<u32>) -> vec4<u32> {
    return look_up(nibbles, vec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u));
}

// Four int8 for each word of magnitudes, negated where the low bit of `signs`' byte is set.
// Seven bits are negated first, so that no carry reaches the next byte, even from a zero.
fn with_signs(magnitudes: vec4<u32>, signs: vec4<u32>) -> vec4<u32> {
    let top = signs << vec4(7u);
    return ((magnitudes ^ (top - signs)) + signs) ^ top;
}

// MXFP4's nibbles are a sign and one of the magnitudes 0 1 2 3 4 6 8 12.
fn fp4_levels(nibbles: vec4<u32>) -> vec4<u32> {
    let fours = nibbles & vec4(0x04040404u);
    let excess = nibbles & (fours - (fours >> vec4(2u)));
    let magnitudes = (nibbles & vec4(0x07070707u)) + excess + (excess & (excess << vec4(1u)));
    return with_signs(magnitudes, (nibbles >> vec4(3u)) & vec4(0x01010101u));
}

// The parity of each eight signs of IQ2 and IQ3, at bits 1, 3, 5 and 7: see quant/codebook_planes.py.
fn spare_bits(signs: u32) -> u32 {
    let halves = signs ^ (signs >> 16u);
    let bytes = halves ^ (halves >> 8u);
    return (bytes ^ (bytes << 1u)) & 0xaau;
}

// The same four bits, side by side.
fn spare_nibble(spares: u32) -> u32 {
    let pairs = ((spares >> 1u) | (spares >> 2u)) & 0x33u;
    return (pairs | (pairs >> 2u)) & 15u;
}

// A group of IQ2 or IQ3, whose halves have the scales d * (2 * level + 1).
fn codebook_unit(low: vec4<u32>, high: vec4<u32>, signs: u32, d: f32, levels: vec2<u32>) -> Unit {
    let scale = d * vec2<f32>(2u * (levels & vec2(15u)) + 1u);
    return Unit(with_signs(low, low_bits(signs)), with_signs(high, high_bits(signs)), scale, vec2(0.0));
}
