#include <cuda_fp16.h>

extern "C" __global__ void collectives(const int *x, int (*y)[64]) {
    __shared__ int total;
    int t = threadIdx.x, value = x[t];
    y[0][t] = __shfl_up_sync(~0u, value, 3, 16);
    y[1][t] = __shfl_down_sync(~0u, value, 3, 8);
    y[2][t] = __shfl_xor_sync(~0u, value, 5);
    y[3][t] = __shfl_sync(~0u, value, 9, 8);
    y[4][t] = __ballot_sync(~0u, value > 0);
    y[5][t] = __all_sync(~0u, t != 40) + 2 * __any_sync(~0u, t == 40);
    y[6][t] = __reduce_add_sync(t & 16 ? 0xffff0000 : 0xffff, value);
    y[7][t] = __reduce_min_sync(~0u, value);
    if (t == 0) total = 0;
    y[8][t] = __syncthreads_count(value > 0);
    atomicAdd(&total, value);
    __syncthreads();
    y[9][t] = total;
    if (t % 4 == 1) y[10][t] = __activemask();
}

// A is 16 rows of 32 bytes and B is 8 columns of 32 bytes, or, as halves, 16 rows of 8.
#define LOAD_FRAGMENTS(b_modifier)                                                                \
    __shared__ uint4 tile[48];                                                                    \
    int lane = threadIdx.x;                                                                       \
    tile[lane] = a_rows[lane];                                                                    \
    if (lane < 16) tile[32 + lane] = b_rows[lane];                                                \
    __syncwarp();                                                                                 \
    unsigned a[4], b[2], base = __cvta_generic_to_shared(tile);                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"               \
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                                 \
                 : "r"(base + lane % 16 * 32 + lane / 16 * 16));                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" b_modifier ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(b[0]), "=r"(b[1])                                                         \
                 : "r"(base + 512 + (*b_modifier ? lane * 16 : lane % 8 * 32 + lane / 8 * 16)));  \
    auto upper = c + lane / 4 * 8 + lane % 4 * 2, lower = upper + 64;

extern "C" __global__ void mma_s8_k32(const uint4 *a_rows, const uint4 *b_rows, int *c) {
    LOAD_FRAGMENTS("")
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

extern "C" __global__ void mma_s8_k16(const uint4 *a_rows, const uint4 *b_rows, int *c) {
    LOAD_FRAGMENTS("")
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32"
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

extern "C" __global__ void mma_f16(const uint4 *a_rows, const uint4 *b_rows, float *c) {
    LOAD_FRAGMENTS(".trans")
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// These take plain matrices, and find their fragments by the formulas of NVIDIA's PTX manual
// ("Matrix Fragments for mma.m8n8k16", and likewise the others). B is given by columns.
extern "C" __global__ void mma_s8_m8n8k16(const int (*a)[4], const int (*b)[4], int (*c)[8]) {
    const int group = threadIdx.x >> 2, in_group = threadIdx.x % 4;
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(c[group][2 * in_group]), "+r"(c[group][2 * in_group + 1])
        : "r"(a[group][in_group]), "r"(b[group][in_group]));
}

extern "C" __global__ void mma_f16_m16n8k8(const int (*a)[4], const int (*b)[4], float (*c)[8]) {
    const int group = threadIdx.x >> 2, in_group = threadIdx.x % 4;
    float *upper = &c[group][2 * in_group], *lower = &c[group + 8][2 * in_group];
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[group][in_group]), "r"(a[group + 8][in_group]), "r"(b[group][in_group]));
}

extern "C" __global__ void mma_tf32_m16n8k8(const int (*a)[8], const int (*b)[8], float (*c)[8]) {
    const int group = threadIdx.x >> 2, in_group = threadIdx.x % 4;
    float *upper = &c[group][2 * in_group], *lower = &c[group + 8][2 * in_group];
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[group][in_group]), "r"(a[group + 8][in_group]), "r"(a[group][in_group + 4]),
          "r"(a[group + 8][in_group + 4]), "r"(b[group][in_group]), "r"(b[group][in_group + 4]));
}

extern "C" __global__ void mma_tf32_m16n8k4(const int (*a)[4], const int (*b)[4], float (*c)[8]) {
    const int group = threadIdx.x >> 2, in_group = threadIdx.x % 4;
    float *upper = &c[group][2 * in_group], *lower = &c[group + 8][2 * in_group];
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32"
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[group][in_group]), "r"(a[group + 8][in_group]), "r"(b[group][in_group]));
}

struct Polynomial { char degree; double scale; float coefficients[4]; };
__constant__ float offsets[4] = {0.5f, -1, 2};

__device__ __noinline__ float2 sum_and_first(const float *values, int n) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += values[i];
    return {sum, values[0]};
}

// A struct parameter, constant memory, and one function called on three address spaces.
extern "C" __global__ void spaces(Polynomial p, const float *x, float *y) {
    __shared__ float tile[4];
    float local[4];
    int t = threadIdx.x;
    tile[t] = p.coefficients[t] + offsets[t];
    for (int i = 0; i < p.degree; i++) local[i] = x[i] * p.scale;
    __syncthreads();
    float2 result = sum_and_first(t == 0 ? x : t == 1 ? tile : local, p.degree);
    y[t] = t == 3 ? result.y : result.x;
}

extern "C" __global__ void jump_table(int *y) {
    asm volatile("{ table: .branchtargets zero, one, two; brx.idx %1, table;"
                 "zero: mov.u32 %0, 7; bra done; one: mov.u32 %0, 8; bra done;"
                 "two: mov.u32 %0, 9; done: }"
                 : "=r"(y[threadIdx.x]) : "r"(threadIdx.x % 3));
}

extern "C" __global__ void library_math(const float *x, float (*y)[256]) {
    int t = threadIdx.x;
    float v = x[t];
    y[0][t] = expf(v);
    y[1][t] = sinf(v * 65536);
    y[2][t] = tanhf(v);
    y[3][t] = powf(fabsf(v), 1.5f);
    y[4][t] = log1pf(fabsf(v));
    y[5][t] = roundf(v);
    y[6][t] = cos(double(v) * 1e12);
    y[7][t] = __fdividef(v, 1 + __expf(-v));
    half2 pair = __floats2half2_rn(v, 3);
    y[8][t] = __low2float(__hmax2(__hmul2(pair, __lowhigh2highlow(pair)), __hneg2(pair)));
}
