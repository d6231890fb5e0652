// What all weight formats decode to, and the pieces that their decoders share.
// `trueno/quant/planes.py` describes the planes, and the order of nibbles, crumbs and bits.
//
// A format has `load`, which only issues the loads of a unit, and `decode`, which only computes.
// So a kernel can keep many units in flight before it touches the first.
#include "include/f16.cu"

// A group of 32 weights as int8, in two halves of 16: weight = scale * int8 - offset.
struct Unit { uint4 low, high; float2 scale, offset; };

__device__ uint4 operator&(uint4 a, u32 b) { return {a.x & b, a.y & b, a.z & b, a.w & b}; }
__device__ uint4 operator<<(uint4 a, u32 b) { return {a.x << b, a.y << b, a.z << b, a.w << b}; }
__device__ uint4 operator>>(uint4 a, u32 b) { return {a.x >> b, a.y >> b, a.z >> b, a.w >> b}; }
__device__ uint4 operator|(uint4 a, uint4 b) { return {a.x | b.x, a.y | b.y, a.z | b.z, a.w | b.w}; }

// The WIDTH-bit field at bit `from` of each byte, moved to bit `to`: one shift and one mask.
template <u32 WIDTH>
__device__ u32 field(u32 word, u32 from, u32 to) {
    return (from > to ? word >> (from - to) : word << (to - from)) & (0x01010101 * ((1u << WIDTH) - 1) << to);
}

// Four such fields that follow each other in a word, a word for each.
template <u32 WIDTH>
__device__ uint4 fields(u32 word, u32 from, u32 to) {
    return {field<WIDTH>(word, from, to), field<WIDTH>(word, from + WIDTH, to),
            field<WIDTH>(word, from + 2 * WIDTH, to), field<WIDTH>(word, from + 3 * WIDTH, to)};
}

__device__ uint4 low_nibbles(uint4 words, u32 to = 0) { return (words << to) & (0x0f0f0f0fu << to); }
__device__ uint4 high_nibbles(uint4 words, u32 to = 0) { return (words >> (4 - to)) & (0x0f0f0f0fu << to); }
__device__ uint4 crumbs(u32 word, u32 to = 0) { return fields<2>(word, 0, to); }
__device__ uint4 low_bits(u32 word, u32 to) { return fields<1>(word, 0, to); }
__device__ uint4 high_bits(u32 word, u32 to) { return fields<1>(word, 4, to); }

__device__ float2 both(float x) { return {x, x}; }
__device__ float signed_byte(u32 word, u32 byte) { return static_cast<signed char>(word >> 8 * byte); }

// The scale and the offset of a group of Q4_K or Q5_K.
__device__ float2 k_scales(uint4 header, u32 unit) {
    const float2 d = f16_pair(header.x);
    const u32 byte = __byte_perm(header.y, header.z, unit % 8);
    const u32 nibble = header.w >> 4 * (unit % 8);
    return {d.x * int(byte & 63), d.y * int((byte >> 6 & 3) | (nibble & 15) << 2)};
}

// Four nibbles' items in a table of 16 int8. A byte permutation looks up four at once in eight.
__device__ u32 look_up(u32 nibbles, uint4 table) {
    const u32 lower = __byte_perm(table.x, table.y, nibbles & 0x7777);
    const u32 upper = __byte_perm(table.z, table.w, nibbles & 0x7777);
    return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

__device__ Unit table_unit(uint4 nibbles, uint4 table, float scale) {
    u32 low[4], high[4];
    #pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const u32 first = look_up(element(nibbles, i), table), second = look_up(element(nibbles, i) >> 16, table);
        low[i] = __byte_perm(first, second, 0x6420);
        high[i] = __byte_perm(first, second, 0x7531);
    }
    return {{low[0], low[1], low[2], low[3]}, {high[0], high[1], high[2], high[3]}, both(scale)};
}

// IQ4's nibbles index the levels -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
__device__ Unit iq4_unit(uint4 nibbles, float scale) {
    return table_unit(nibbles, {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}, scale);
}

#include "include/codebook.cu"

// The base of a quantized format, which may redefine HALVES and OFFSET.
template <class Format>
struct Quantized {
    static constexpr u32 QUADS = 8;         // weights in a unit, in fours
    static constexpr bool HALVES = false;   // whether scales differ by half
    static constexpr bool OFFSET = false;   // whether there are offsets

    template <class Packed>
    __device__ static float4 floats(const Packed& packed, u32 unit, u32 quad) {
        const Unit w = Format::decode(packed, unit);
        const bool upper = quad >= 4;
        const u32 word = upper ? element(w.high, quad) : element(w.low, quad);
        const float4 levels = {signed_byte(word, 0), signed_byte(word, 1), signed_byte(word, 2), signed_byte(word, 3)};
        return levels * (upper ? w.scale.y : w.scale.x) - (upper ? w.offset.y : w.offset.x);
    }
};
