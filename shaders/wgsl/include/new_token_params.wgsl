#for name in NORMS
    ${name}_eps: f32,
#endfor
#include "include/heads_params.wgsl"
#include "include/cache_params.wgsl"
