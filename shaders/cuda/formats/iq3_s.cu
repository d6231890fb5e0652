// IQ3_S: weight = d * (2 * level + 1) * sign * magnitude, from 512 rows of 4.
// Planes: eight codes; the signs; the codes' ninth bits and the level; d.
struct IQ3_S : Quantized<IQ3_S> {
    struct Packed { uint2 codes; u32 signs, rest, d; Codebook<4, 1> book; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.pair(0, unit), w.word(8, unit), w.half(12, unit), w.half(14, unit >> 3), {w, 14}};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        return codebook_unit(p.book.magnitudes(p.codes.x, p.rest), p.book.magnitudes(p.codes.y, p.rest >> 4),
                             p.signs, f16_pair(p.d).x, p.rest >> 8, p.rest >> 8);
    }
};
