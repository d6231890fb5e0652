#for name in "qkv" if STORES else "q"
    const float* __restrict__ ${name},
#endfor
#for name in NORMS
    const float* __restrict__ ${name}_gamma, float ${name}_eps,
#endfor
    const uint4* __restrict__ turns,
#include "include/heads_params.cu"
#include "include/cache_params.cu"
