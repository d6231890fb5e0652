// What IQ2 and IQ3 share. `trueno/quant/codebook_planes.py` describes their codebooks and signs.

// Rows of WIDTH magnitudes, whose numbers have TOP bits beyond a byte. Looking one up depends on
// another load, so it is left to `decode`. The rows are few, and stay in L1.
template <u32 WIDTH, u32 TOP>
struct Codebook {
    const u32* rows;

    Codebook() = default;

    // It follows d, which is the plane after `before` bytes per group.
    template <class Planes>
    __device__ Codebook(Planes w, u32 before)
        : rows(reinterpret_cast<const u32*>(w.data + size_t(w.groups) * before + w.groups / 4)) {}

    // The 16 magnitudes whose rows have their low bytes in `codes`, and the other bits in `tops`.
    __device__ uint4 magnitudes(u32 codes, u32 tops = 0) const {
        const auto row = [=](u32 i) { return (codes >> 8 * i & 255) | (tops >> TOP * i & (1 << TOP) - 1) << 8; };
        if constexpr (WIDTH == 4) {
            return {__ldg(rows + row(0)), __ldg(rows + row(1)), __ldg(rows + row(2)), __ldg(rows + row(3))};
        } else {
            const uint2* pairs = reinterpret_cast<const uint2*>(rows);
            const uint2 first = __ldg(pairs + row(0)), second = __ldg(pairs + row(1));
            return {first.x, first.y, second.x, second.y};
        }
    }
};

// The parity of each eight signs, at bits 1, 3, 5 and 7.
__device__ u32 spare_bits(u32 signs) {
    const u32 halves = signs ^ signs >> 16, bytes = halves ^ halves >> 8;
    return (bytes ^ bytes << 1) & 0xaa;
}

// The same four bits, side by side.
__device__ u32 spare_nibble(u32 spares) {
    const u32 pairs = (spares >> 1 | spares >> 2) & 0x33;
    return (pairs | pairs >> 2) & 15;
}

// Each byte negated where the low bit of `signs`' byte is set. No magnitude is 0, so none carries.
__device__ uint4 with_signs(uint4 magnitudes, uint4 signs) {
    const auto negated = [](u32 word, u32 bits) { return (word ^ bits * 255) + bits; };
    return {negated(magnitudes.x, signs.x), negated(magnitudes.y, signs.y),
            negated(magnitudes.z, signs.z), negated(magnitudes.w, signs.w)};
}

// A group whose halves have the scales d * (2 * level + 1).
__device__ Unit codebook_unit(uint4 low, uint4 high, u32 signs, float d, u32 low_level, u32 high_level) {
    return {with_signs(low, low_bits(signs, 0)), with_signs(high, high_bits(signs, 0)),
            {d * int(2 * low_level + 1), d * int(2 * high_level + 1)}};
}
