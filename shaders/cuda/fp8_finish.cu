// Scales cuBLASLt's product of two E4M3 matrices by token and by row, and applies the epilogue.
// A thread makes one result. A token's row of `product` is padded to `padded_rows`.
#include "include/entry.cu"
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE

#buffer const float* product
#buffer const float* x_scales
#buffer const float* w_scales

extern "C" __global__ void __launch_bounds__(THREADS) fp8_finish(${parameters()}) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / w_rows, row = index % w_rows;
    if (token >= tokens) return;
    EPILOGUE_OF_w.finish(token, row, product[token * padded_rows + row] * x_scales[token] * w_scales[row]);
}
