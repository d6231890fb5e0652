// Q4_K: weight = d * scale * q - dmin * min, in blocks of 256. Planes: nibbles, 16-byte headers.
struct Q4_K : Quantized<Q4_K> {
    static constexpr bool OFFSET = true;
    struct Packed { uint4 nibbles, header; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.quad(0, unit), w.header(16, unit)};
    }

    __device__ static Unit decode(const Packed& p, u32 unit) {
        const float2 scales = k_scales(p.header, unit);
        return {low_nibbles(p.nibbles), high_nibbles(p.nibbles), both(scales.x), both(scales.y)};
    }
};
