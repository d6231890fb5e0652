// IQ2_XS: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 512 rows of 8.
// Planes: four codes and the signs, whose spare bits are the codes' ninth; two levels; d.
struct IQ2_XS : Quantized<IQ2_XS> {
    static constexpr bool HALVES = true;
    struct Packed { uint2 group; u32 levels, d; Codebook<8, 1> book; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.pair(0, unit), w.byte(8, unit), w.half(9, unit >> 3), {w, 9}};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        const u32 spares = spare_bits(p.group.y), tops = spare_nibble(spares);
        return codebook_unit(p.book.magnitudes(p.group.x, tops), p.book.magnitudes(p.group.x >> 16, tops >> 2),
                             p.group.y ^ spares << 24, f16_pair(p.d).x * (1.0f / 8), p.levels & 15, p.levels >> 4);
    }
};
