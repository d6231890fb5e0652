// F16 tensor cores, from sm_75. With g = lane / 4 and t = lane % 4, a lane holds:
//   of A, 16 rows by 16 columns  words (row g, row g + 8) for the columns 2t and 2t + 1, then for 8 more
//   of B, 8 rows by 16 columns   words for row g, and the same columns
//   of the sums A . B^T          (row g, row g + 8) of A by (row 2t, row 2t + 1) of B
#takes ARCHITECTURE=80

// Four blocks of 8 rows by 16 bytes, in that order of lanes. Lane i names row i % 8 of block i / 8.
#for name, modifier in (("load_fragments", ""), ("load_transposed_fragments", ".trans"))
__device__ uint4 ${name}(const uint4* row) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4${modifier}.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(u32(__cvta_generic_to_shared(row))) : "memory");
    return words;
}
#endfor

#if ARCHITECTURE >= 80
__device__ void mma_f16(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// In one instruction, for values that cannot overflow.
__device__ u32 rounded_f16_pair(float low, float high) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#else
// sm_75 has only the shape of 8 columns. Its fragments are those of either half above.
__device__ void mma_8_columns(float (&sums)[4], u32 a_top, u32 a_bottom, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a_top), "r"(a_bottom), "r"(b));
}

__device__ void mma_f16(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    mma_8_columns(sums, a.x, a.y, b_low);
    mma_8_columns(sums, a.z, a.w, b_high);
}

// For values that cannot overflow.
__device__ u32 rounded_f16_pair(float low, float high) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(word) : "f"(low), "f"(high));
    return word;
}
#endif
