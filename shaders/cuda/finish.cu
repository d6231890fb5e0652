// Adds up the `parts` of each token's product, and applies the epilogue. A thread makes one result.
// The parts are stretches of the columns or, if WEIGHTED, the results of the token's experts.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/fault.cu"
#include "include/term.cu"
#include "include/epilogue.cu" "w", EPILOGUE

#buffer const float* partial
#if WEIGHTED
#buffer const int* ids
#buffer const float* shares
#buffer int2* fault
#endif

extern "C" __global__ void __launch_bounds__(THREADS) finish(${parameters()}) {
    follow_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, token = index / w_rows, row = index % w_rows;
    if (token >= tokens) return;
    float sum = 0;
    #pragma unroll 4
    for (u32 part = token * parts; part < (token + 1) * parts; part++) {
#if WEIGHTED
        if (row == 0 && u32(ids[part]) >= experts) report(fault, check, ids[part]);
        sum += partial[part * w_rows + row] * shares[part];
#else
        sum += partial[part * w_rows + row];
#endif
    }
    EPILOGUE_OF_w.finish(token, row, sum);
}
