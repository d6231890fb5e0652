// Prepares float activations for a product: the RMS norm, if NORM, and int8 quantization.
// The norm's factor is one number for a token, so it can wait until after the quantization, or
// after the product. That way x is read once.
#include "include/int8.cu"
#include "include/workgroup.cu"

constexpr bool NORM = ${int(NORM)};
#if NORM
#buffer const float4* gamma
#else
constexpr const float4* gamma = nullptr;
#endif

struct FloatRows {
    const float4* x;
    const float4* gamma;
    u32 quads;
    float eps;

    __device__ float4 plain(u32 token, u32 quad) const { return x[token * quads + quad]; }
    __device__ float4 gain(u32 quad) const { return NORM ? gamma[quad] : splat(1); }
    __device__ float4 operator()(u32 token, u32 quad) const { return plain(token, quad) * gain(quad); }

    __device__ void prefetch_gains() const {
        constexpr u32 QUADS_IN_A_SECTOR = 2;
        if (!NORM) return;
        #pragma unroll 1
        for (u32 quad = QUADS_IN_A_SECTOR * threadIdx.x; quad < quads; quad += QUADS_IN_A_SECTOR * THREADS) prefetch_to_l2(gamma + quad);
    }

    // This thread's share of a token's sum of squares.
    __device__ float squares(u32 token) const {
        float sum = 0;
        #pragma unroll 4
        for (u32 quad = threadIdx.x; quad < quads; quad += THREADS) {
            sum = dot(plain(token, quad), plain(token, quad), sum);
        }
        return sum;
    }

    // What the norm multiplies a token by, besides gamma. The whole block calls it.
    template <u32 CALL = 0>
    __device__ float norm_factor(float squares) const {
        return NORM ? rsqrtf(across_block<Sum, CALL>(squares) * (0.25f / quads) + eps) : 1;
    }
};

// A quad as int8, with the scale and the sum of its group. Eight adjacent lanes hold a group.
struct Int8Quad { u32 word; float scale, sum; };

template <bool SUMS>
__device__ Int8Quad quantized(float4 quad) {
    const float peak = across_lanes<Peak, 8>(peak_of(quad));
    const float inverse = peak > 1e-35f ? __fdividef(127, peak) : 0, scale = peak * (1.0f / 127);
    const auto level = [=](float value) { return __float_as_uint(fmaf(value, inverse, MAGIC)); };
    const u32 word = __byte_perm(__byte_perm(level(quad.x), level(quad.y), 0x40),
                                 __byte_perm(level(quad.z), level(quad.w), 0x40), 0x5410);
    return {word, scale, SUMS ? scale * across_lanes<Sum, 8>(__dp4a(int(word), int(ONES), 0)) : 0};
}

// Quantizes a token, but for the norm's factor, and returns `squares`. Without SUMS, those are 0.
// A warp's load is 512 adjacent bytes. A thread takes BATCH quads through each stage together, so
// that the latencies of their loads and of their shuffles overlap.
template <u32 BATCH, bool SUMS>
__device__ __forceinline__ float quantize_token(
    const FloatRows& x, u32 token, uint4* values, float2* scales, u32 half_stride
) {
    const u32 lane = threadIdx.x % 8;
    float squares = 0;
    #pragma unroll 1
    for (u32 first = 0; first < x.quads; first += BATCH * THREADS) {
        float4 plain[BATCH] = {}, gains[BATCH] = {};
        Int8Quad results[BATCH];
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const u32 quad = first + i * THREADS + threadIdx.x;
            if (quad < x.quads) plain[i] = x.plain(token, quad);
            if (quad < x.quads || !NORM) gains[i] = x.gain(quad);
        }
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            squares = dot(plain[i], plain[i], squares);
            results[i] = quantized<SUMS>(plain[i] * gains[i]);
        }
        #pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const u32 quad = first + i * THREADS + threadIdx.x, group = quad / 8;
            if (quad < x.quads) reinterpret_cast<u32*>(values + lane / 4 * half_stride + group)[lane % 4] = results[i].word;
            if (quad < x.quads && lane == 0) scales[group] = {results[i].scale, results[i].sum};
        }
    }
    return squares;
}
