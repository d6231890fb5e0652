// RMS norm, or layer norm if CENTERED, and then perhaps a FUNCTION of it and of TERMS, each of
// which is whole, like x, or one value.
// A workgroup owns a row, and its threads take adjacent quads.

#include "include/entry.wgsl"
#include "include/workgroup.wgsl"
#include "include/quads.wgsl" "x", ALIGNED
#include "include/quads.wgsl" "gamma", ALIGNED
#include "include/quads.wgsl" "out", ALIGNED, WRITTEN=True
#if CENTERED
#include "include/quads.wgsl" "beta", ALIGNED
#endif
#for term, is_whole in TERMS
#if is_whole
#include "include/quads.wgsl" term, ALIGNED
#else
var<storage, read> ${term}: array<f32>;

fn load_${term}(at: u32, left: u32) -> vec4<f32> { return vec4(${term}[0]); }
#endif
#endfor
#if FUNCTION
${FUNCTION.source("wgsl", "mapped")}
#endif

fn run(row: u32, thread: u32) {
    let columns = params.columns;
    let base = row * columns;

    var mean = 0.0;
#if CENTERED
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        mean += total(load_x(base + i, columns - i));
    }
    mean = workgroup_sum(mean, thread) / f32(columns);
#endif

    var squares = 0.0;
    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let centered = select(vec4(0.0), load_x(base + i, columns - i) - mean, in_row(columns - i));
        squares += dot(centered, centered);
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(columns) + params.eps);

    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let left = columns - i;
        var quad = (load_x(base + i, left) - mean) * factor * load_gamma(i, left);
#if CENTERED
        quad += load_beta(i, left);
#endif
#if FUNCTION
#for term, _ in TERMS
        let ${term}_quad = load_${term}(base + i, left);
#endfor
        #pragma unroll
        for (var k = 0u; k < 4u; k++) { quad[k] = mapped(quad[k]${"".join(f", {term}_quad[k]" for term, _ in TERMS)}); }
#endif
        store_out(base + i, left, quad);
    }
}
