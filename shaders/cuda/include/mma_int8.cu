// Int8 tensor cores, from sm_75. With g = lane / 4 and t = lane % 4, a lane holds:
//   of A, 16 rows by 16 columns   words (row g, row g + 8), each the columns 4t to 4t + 3
//   of B, 8 tokens by 16 columns  a word: token g, the same columns
//   of the result                 (row g, row g + 8) by (token 2t, token 2t + 1)
// Over 32 columns, the words of the second 16 follow those of the first.
// Each function returns c + A . B^T.
#takes ARCHITECTURE
#if ARCHITECTURE >= 80
__device__ int4 mma_int8(uint2 a, u32 b, int4 c) {
    int4 d;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a.x), "r"(a.y), "r"(b), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w));
    return d;
}

__device__ int4 mma_int8(uint4 a, uint2 b, int4 c) {
    int4 d;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w));
    return d;
}
#else
// sm_75 has only the shape of 8 rows by 16 columns. Its fragments are those of the rows g above.
__device__ int2 mma_8_rows(u32 a, u32 b, int2 c) {
    int2 d;
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};"
                 : "=r"(d.x), "=r"(d.y) : "r"(a), "r"(b), "r"(c.x), "r"(c.y));
    return d;
}

__device__ int4 mma_int8(uint2 a, u32 b, int4 c) {
    const int2 top = mma_8_rows(a.x, b, {c.x, c.y}), bottom = mma_8_rows(a.y, b, {c.z, c.w});
    return {top.x, top.y, bottom.x, bottom.y};
}

__device__ int4 mma_int8(uint4 a, uint2 b, int4 c) {
    return mma_int8(uint2{a.z, a.w}, b.y, mma_int8(uint2{a.x, a.y}, b.x, c));
}
#endif
