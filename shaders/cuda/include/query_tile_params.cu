    const float* __restrict__ q, float* __restrict__ out,
#if CACHE
#include "include/cache_params.cu"
    const int* __restrict__ starts, u32 sequences, u32 rows, u32 start_check,
#else
    const float* __restrict__ k, const float* __restrict__ v, u32 queries, u32 keys, u32 causal,
#endif
#if MASK
    const ${"float" if MASK == "f32" else "u32"}* __restrict__ mask, const u32* __restrict__ mask_starts,
    u32 mask_head_step, u32 mask_query_step, u32 mask_key_step,
#endif
#include "include/heads_params.cu"
#include "include/softmax_params.cu"
