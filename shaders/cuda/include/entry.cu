// What every kernel starts with. No kernel includes a header, so NVRTC alone compiles them all.
// A kernel's parameters are the buffers that it and its includes declare, and the scalars of its
// launch. An include that needs several of them gathers those in a macro, for the kernel to use.
using u32 = unsigned;

constexpr u32 THREADS = ${THREADS};
constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;
constexpr float LOWEST = -3.402823466e38f;

__device__ constexpr u32 ceil_div(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
__device__ constexpr u32 least(u32 a, u32 b) { return a < b ? a : b; }
__device__ constexpr u32 power_of_two_from(u32 value) {
    return value <= 1 ? 1 : 2 * power_of_two_from((value + 1) / 2);
}

// The size of the equal batches, of at most `most`, that cover `count` in the fewest rounds.
__device__ constexpr u32 batch_size(u32 count, u32 most) { return ceil_div(count, ceil_div(count, most)); }

__device__ float negative_infinity() { return __uint_as_float(0xff800000); }

__device__ float4 splat(float x) { return {x, x, x, x}; }
__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 operator-(float4 a, float b) { return a + splat(-b); }
__device__ float4 operator*(float4 a, float b) { return a * splat(b); }
__device__ float total(float4 a) { return (a.x + a.y) + (a.z + a.w); }

// sum + a . b, in four instructions.
__device__ float dot(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// sum + a * factor, likewise.
__device__ float4 scaled_add(float4 a, float factor, float4 sum) {
    return {fmaf(a.x, factor, sum.x), fmaf(a.y, factor, sum.y), fmaf(a.z, factor, sum.z), fmaf(a.w, factor, sum.w)};
}

// Picks by comparing, since an array with a variable index would leave the registers.
template <class Vector>
__device__ auto element(Vector v, u32 i) { return i & 2 ? (i & 1 ? v.w : v.z) : (i & 1 ? v.y : v.x); }

__device__ void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}
