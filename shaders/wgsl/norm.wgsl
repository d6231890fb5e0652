// RMS norm, or layer norm if CENTERED, and then perhaps a FUNCTION of it and of TERMS, each of
// which is whole, like x, or one value.
// A workgroup owns a row, and its threads take adjacent quads.
struct Params { groups: u32, columns: u32, eps: f32 }

#include "include/entry.wgsl"
#include "include/quads.wgsl" READ = ["x", "gamma"] + ["beta"] * CENTERED + [term for term, whole in TERMS if whole]; WRITE = ["out"]
#include "include/workgroup.wgsl"
#for term in [term for term, whole in TERMS if not whole]
var<storage, read> ${term}: array<f32>;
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
        let centered = select(vec4(0.0), load_x(base + i, columns - i) - mean, within(columns - i));
        squares += dot(centered, centered);
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(columns) + params.eps);

    for (var i = 4u * thread; i < columns; i += 4u * THREADS) {
        let left = columns - i;
        var quad = (load_x(base + i, left) - mean) * factor * load_gamma(i, left)${" + load_beta(i, left)" * CENTERED};
#for term, whole in TERMS
        let ${term}_quad = ${"load_%s(base + i, left)" % term if whole else "vec4(%s[0])" % term};
#endfor
#for lane in "xyzw" if FUNCTION else ""
        quad.${lane} = mapped(quad.${lane}${"".join(", %s_quad.%s" % (term, lane) for term, _ in TERMS)});
#endfor
        store_out(base + i, left, quad);
    }
}
