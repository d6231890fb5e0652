// Q5_K: Q4_K with a fifth bit. Planes: nibbles, fifth bits, 16-byte headers.
struct Q5_K : Quantized<Q5_K> {
    static constexpr bool OFFSET = true;
    struct Packed { uint4 nibbles, header; u32 bits; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.quad(0, unit), w.header(20, unit), w.word(16, unit)};
    }

    __device__ static Unit decode(const Packed& p, u32 unit) {
        const float2 scales = k_scales(p.header, unit);
        return {low_nibbles(p.nibbles) | low_bits(p.bits, 4),
                high_nibbles(p.nibbles) | high_bits(p.bits, 4),
                both(scales.x), both(scales.y)};
    }
};
