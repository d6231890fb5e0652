// Int8 tensor cores, from sm_80. With g = lane / 4 and t = lane % 4, a lane holds:
//   of A, 16 rows by 16 columns   words (row g, row g + 8), each the columns 4t to 4t + 3
//   of B, 8 tokens by 16 columns  a word: token g, the same columns
//   of the result                 (row g, row g + 8) by (token 2t, token 2t + 1)
// Results start from `magic`, and so come out as the floats MAGIC + product.
#include "include/mma_f16.cu"

// MAGIC_BITS four times, since a grid has one axis. The compiler cannot know that. If it saw a
// constant, it would set four registers anew for each product.
__device__ uint4 magic_words() {
    return {MAGIC_BITS + blockIdx.y, MAGIC_BITS + blockIdx.z, MAGIC_BITS * gridDim.y, MAGIC_BITS * gridDim.z};
}

__device__ float4 as_floats(int4 bits) {
    return {__int_as_float(bits.x), __int_as_float(bits.y), __int_as_float(bits.z), __int_as_float(bits.w)};
}

__device__ float4 mma_16_columns(u32 a_top, u32 a_bottom, u32 b, uint4 magic) {
    int4 d;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a_top), "r"(a_bottom), "r"(b), "r"(magic.x), "r"(magic.y), "r"(magic.z), "r"(magic.w));
    return as_floats(d);
}

// `a` is the top and bottom of the low half, then of the high half.
__device__ float4 mma_32_columns(uint4 a, u32 b_low, u32 b_high, uint4 magic) {
    int4 d;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high), "r"(magic.x), "r"(magic.y), "r"(magic.z), "r"(magic.w));
    return as_floats(d);
}

// As mma_f16.
__device__ void mma_bf16(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// The same over 8 columns.
__device__ void mma_bf16(float (&sums)[4], uint2 a, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.x), "r"(a.y), "r"(b));
}

__device__ u32 rounded_bf16_pair(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// Two bf16 that add up to `value`, to 17 bits.
__device__ u32 split_bf16(float value) {
    return rounded_bf16_pair(value - __uint_as_float(rounded_bf16_pair(0, value)), value);
}

// What `split_bf16` leaves out.
__device__ float rest_of(float value) {
    const u32 pieces = split_bf16(value);
    return value - __uint_as_float(pieces & 0xffff0000) - __uint_as_float(pieces << 16);
}

// Starts a copy that bypasses the registers, of 16 bytes or else of zeros.
__device__ void copy_async(uint4* shared, const uint4* global, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(__cvta_generic_to_global(global)), "r"(exists ? 16 : 0) : "memory");
}

__device__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
