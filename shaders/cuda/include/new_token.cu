// The q, and if STORES the k and v, of tokens that enter the cache, an octet at a time. Those in
// NORMS are normalized by head, and q and k are rotated.
#include "include/fault.cu"
#include "include/octet.cu"
#include "include/cache.cu" STORES
#include "include/rotation.cu"

constexpr u32 QUADS = 2 * OCTETS;

// One head of a token. Without `gamma` it is not normalized, and without `turns` not rotated.
// `turns` has for each value its frequency, the value that it pairs with and their axis, and its magnitude.
struct NewHead {
    const float *x, *gamma;
    float eps;
    const uint4* turns;
    uint3 angles;

    __device__ float gained(u32 i) const { return ${"gamma ? x[i] * gamma[i] : " if NORMS else ""}x[i]; }

    __device__ float turned(u32 i) const {
        if (!turns) return gained(i);
        const uint4 entry = turns[i];
        const u32 other = entry.z & 0xffff, axis = entry.z >> 16;
        const float2 turn = rotation(axis == 0 ? angles.x : axis == 1 ? angles.y : angles.z, {entry.x, entry.y});
        return (gained(i) * turn.x + gained(other) * (other > i ? -turn.y : turn.y)) * __uint_as_float(entry.w);
    }

    __device__ float factor() const {
        if (!${int(bool(NORMS))} || !gamma) return 1;
        float4 squares = {};
        #pragma unroll 16
        for (u32 quad = 0; quad < QUADS; quad++) {
            const float4 values = reinterpret_cast<const float4*>(x)[quad];
            squares = squares + values * values;
        }
        return rsqrtf(total(squares) * (1.0f / HEAD_DIM) + eps);
    }

    __device__ __forceinline__ Octet operator()(u32 octet) const {
        const u32 i = 8 * octet;
        return Octet{{turned(i), turned(i + 1), turned(i + 2), turned(i + 3)},
                     {turned(i + 4), turned(i + 5), turned(i + 6), turned(i + 7)}} * factor();
    }
};

#buffer const uint4* turns
#for name in ("qk" if LATENT else "qkv") if STORES else "q"
#buffer const float* ${name}
#if name in NORMS
#buffer const float* ${name}_gamma
#else
constexpr const float* ${name}_gamma = nullptr;
constexpr float ${name}_eps = 0;
#endif
#endfor

// A head of q or k, or an octet of one of v, whose last one repeats. `head` counts those of all rows.
#define TURNED_HEAD(x, head) NewHead{x + (head) * HEAD_DIM, x##_gamma, x##_eps, turns, angles}
#if LATENT
#define VALUE_OCTET(head, octet) TURNED_HEAD(k, head)(min(octet + (OCTETS - VALUE_OCTETS), OCTETS - 1))
#else
#define VALUE_OCTET(head, octet) NewHead{v + (head) * VALUE_DIM, v_gamma, v_eps, nullptr, angles}(min(octet, VALUE_OCTETS - 1))
#endif
#if STORES

// As the cache holds it. The four lanes that have the octets of a block call it together.
__device__ Loaded as_cached(Octet octet) {
    float peak = Peak()(peak_of(octet.low), peak_of(octet.high));
#if CACHE == "q8_0"
    const u32 block = 0xfu << (threadIdx.x % WARP & ~3);
    peak = Peak()(peak, __shfl_xor_sync(block, peak, 1));
    peak = Peak()(peak, __shfl_xor_sync(block, peak, 2));
#endif
    return narrowed(octet, peak);
}

__device__ void store_token(Page page, u32 position, u32 octet, Loaded key, Loaded value) {
    if (!page.valid) return;
    const u32 slot = position % PAGE;
    const bool has_value = ${int(not LATENT)} && octet < VALUE_OCTETS;
#if CACHE == "q8_0"
    page.stored_key(slot, octet) = key.bytes;
    if (has_value) page.stored_value(slot, octet) = value.bytes;
    if (octet % 4 == 0) page.steps(slot, octet) = key.step | value.step << 16;
#else
    page.stored_key(slot, octet) = key;
    if (has_value) page.stored_value(slot, octet) = value;
#endif
}
#endif
