// IQ3_XXS: weight = d / 4 * (2 * level + 1) * sign * magnitude, from 256 rows of 4.
// Planes: eight codes; the signs, whose spare bits are the level; d.
struct IQ3_XXS : Quantized<IQ3_XXS> {
    struct Packed { uint2 codes; u32 signs, d; Codebook<4, 0> book; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.pair(0, unit), w.word(8, unit), w.half(12, unit >> 3), {w, 12}};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        const u32 spares = spare_bits(p.signs), level = spare_nibble(spares);
        return codebook_unit(p.book.magnitudes(p.codes.x), p.book.magnitudes(p.codes.y),
                             p.signs ^ spares << 24, f16_pair(p.d).x * (1.0f / 4), level, level);
    }
};
