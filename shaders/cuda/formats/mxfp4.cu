// MXFP4: weight = 2^(e - 128) * level[q]. Planes: nibbles, e.
struct MXFP4 : Quantized<MXFP4> {
    struct Packed { uint4 nibbles; u32 e; };

    template <class Planes>
    __device__ static Packed load(Planes w, int unit) {
        return {w.quad(0, unit), w.byte(16, unit)};
    }

    __device__ static Unit decode(const Packed& p, u32) {
        // The levels are 0 1 2 3 4 6 8 12, and then their negatives. The two least scales are
        // subnormal float32, and count as zero.
        const uint4 levels = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
        return table_unit(p.nibbles, levels, __uint_as_float((max(p.e, 1u) - 1) << 23));
    }
};
