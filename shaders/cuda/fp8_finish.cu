// Scales cuBLASLt's product of two E4M3 matrices by token and by row, and applies the epilogue.
// A thread makes one result. A token's row of `product` is padded to `padded_rows`.
#set W, _, EPILOGUE = MATRIX
#set EXPERTS = None
#include "include/entry.cu"
#include "include/term.cu"
#include "include/epilogue.cu"

extern "C" __global__ void __launch_bounds__(THREADS) fp8_finish(
    const float* __restrict__ product, const float* __restrict__ x_scales, const float* __restrict__ w_scales,
#include "include/epilogue_params.cu"
    u32 tokens, u32 w_rows, u32 padded_rows
) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / w_rows, row = index % w_rows;
    if (token >= tokens) return;
    ${epilogue_of(W, EPILOGUE)}.finish(token, row, product[token * padded_rows + row] * x_scales[token] * w_scales[row]);
}
