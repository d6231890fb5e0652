// The x of gemv.wgsl. By ACTIVATIONS, it is
//   "int8"    quantized already, by quantize.wgsl
//   "inline"  normalized and quantized into shared memory by each workgroup, which saves a launch
//   "f32"     read as floats
// The whole workgroup calls `prepare_activations`.
#include "include/int8.wgsl"

// Only the kernels of a few tokens are compiled for each length of row.
fn columns() -> u32 { return ${f"{COLUMNS}u" if COLUMNS else "params.columns"}; }

// Each token's row among the activations, and what its norm still has to multiply its sums by.
var<private> x_rows: array<u32, TOKENS>;
var<private> norm_factors: array<f32, TOKENS>;

#if ACTIVATIONS == "int8"
var<storage, read> x_values: array<vec4<u32>>;
var<storage, read> x_scales: array<vec2<f32>>;

fn prepare_activations(tokens: Tokens, thread: u32) {
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        x_rows[t] = source(tokens, t);
        norm_factors[t] = 1.0;
    }
}
#elif ACTIVATIONS == "inline"
#include "include/prepare.wgsl"

const GROUPS = ${COLUMNS // 32}u;
var<workgroup> x_values: array<vec4<u32>, 2u * TOKENS * GROUPS>;
var<workgroup> x_scales: array<vec2<f32>, TOKENS * GROUPS>;

fn prepare_activations(tokens: Tokens, thread: u32) {
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        var squares = 0.0;
        for (var group = thread; group < GROUPS; group += THREADS) {
            let packed = quantized(source(tokens, t), 8u * GROUPS, group, &squares);
            x_values[2u * t * GROUPS + group] = packed.low;
            x_values[(2u * t + 1u) * GROUPS + group] = packed.high;
            x_scales[t * GROUPS + group] = vec2(packed.scale, packed.sum);
        }
        x_rows[t] = t;
        norm_factors[t] = norm_factor(squares, 8u * GROUPS, thread);
    }
    // The norm has barriers of its own.
    if !NORM { workgroupBarrier(); }
}
#else
#include "include/prepare.wgsl"

fn prepare_activations(tokens: Tokens, thread: u32) {
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        x_rows[t] = source(tokens, t);
        norm_factors[t] = 1.0;
    }
#if NORM
    // Eight copies of the norm would be slow to compile, so only the store is unrolled.
    for (var token = 0u; token < TOKENS; token++) {
        let quads = columns() / 4u;
        let factor = norm_factor(squares_of(source(tokens, token), quads, thread), quads, thread);
        #pragma unroll
        for (var t = 0u; t < TOKENS; t++) { if token == t { norm_factors[t] = factor; } }
    }
#endif
}
#endif
#if ACTIVATIONS != "f32"

fn int8_activations(row: u32, group: u32) -> Int8Group {
    let groups = columns() / 32u;
    let scales = x_scales[row * groups + group];
    let low = 2u * row * groups + group;
    return Int8Group(x_values[low], x_values[low + groups], scales.x, scales.y);
}
#endif
