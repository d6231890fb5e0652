// IQ2_XXS: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 256 rows of 8.
// Planes: four codes and the signs, whose spare bits are the level; d.
struct IQ2_XXS : Quantized<IQ2_XXS> {
    struct Packed { uint2 group; u32 d; Codebook<8, 0> book; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.pair(0, unit), w.half(8, unit >> 3), {w, 8}};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        const u32 spares = spare_bits(p.group.y), level = spare_nibble(spares);
        return codebook_unit(p.book.magnitudes(p.group.x), p.book.magnitudes(p.group.x >> 16),
                             p.group.y ^ spares << 24, f16_pair(p.d).x * (1.0f / 8), level, level);
    }
};
