// IQ2_S: weight = d / 8 * (2 * level + 1) * sign * magnitude, from 1,024 rows of 8.
// Planes: four codes and the signs; the codes' top crumbs and two levels; d.
struct IQ2_S : Quantized<IQ2_S> {
    static constexpr bool HALVES = true;
    struct Packed { uint2 group; u32 rest, d; Codebook<8, 2> book; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.pair(0, unit), w.half(8, unit), w.half(10, unit >> 3), {w, 10}};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        return codebook_unit(p.book.magnitudes(p.group.x, p.rest), p.book.magnitudes(p.group.x >> 16, p.rest >> 4),
                             p.group.y, f16_pair(p.d).x * (1.0f / 8), p.rest >> 8 & 15, p.rest >> 12);
    }
};
