// TF32 tensor cores, from sm_80. They ignore the last 13 bits of each factor. With g = lane / 4 and
// t = lane % 4, a lane holds:
//   of A, 16 rows by 8 columns  (row g, row g + 8) of column t, and then of column t + 4
//   of B, 8 rows by 8 columns   row g of column t, and then of column t + 4
//   of the sums A . B^T         (row g, row g + 8) of A by (row 2t, row 2t + 1) of B
__device__ void mma_tf32(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// The same over the first four columns.
__device__ void mma_tf32(float (&sums)[4], uint2 a, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.x), "r"(a.y), "r"(b));
}
