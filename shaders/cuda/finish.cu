// Adds up the `parts` of each token's product, and applies the epilogue. A thread makes one result.
// The parts are stretches of the columns or, if WEIGHTED, the results of the token's experts.
#set W, _, EPILOGUE = MATRIX
#set EXPERTS = None
#include "include/entry.cu"
#include "include/fault.cu"
#include "include/term.cu"
#include "include/epilogue.cu"

extern "C" __global__ void __launch_bounds__(THREADS) finish(
    const float* __restrict__ partial,
#if WEIGHTED
    const int* __restrict__ ids, const float* __restrict__ shares, u32 experts, int2* fault, u32 check,
#endif
#include "include/epilogue_params.cu"
    u32 tokens, u32 w_rows, u32 parts
) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / w_rows, row = index % w_rows;
    if (token >= tokens) return;
    float sum = 0;
    #pragma unroll 4
    for (u32 part = token * parts; part < (token + 1) * parts; part++) {
#if WEIGHTED
        if (row == 0 && u32(ids[part]) >= experts) report(fault, check, ids[part]);
#endif
        sum += partial[part * w_rows + row]${" * shares[part]" * WEIGHTED};
    }
    ${epilogue_of(W, EPILOGUE)}.finish(token, row, sum);
}
