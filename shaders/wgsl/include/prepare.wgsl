// Prepares float activations for a product: the RMS norm, if NORM, and int8 quantization.
// The norm's factor is one number for a token, so it can wait until after the quantization, or
// after the product. That way x is read once. A row has `quads` quads.
var<storage, read> x: array<vec4<f32>>;

#if NORM
var<storage, read> gamma: array<vec4<f32>>;
#include "include/workgroup.wgsl"
#endif

// What the norm multiplies a token by, besides gamma, from each thread's share of its `squares`.
// The whole workgroup calls it.
fn norm_factor(squares: f32, quads: u32, thread: u32) -> f32 {
#if NORM
    return inverseSqrt(workgroup_sum(squares, thread) / f32(4u * quads) + params.eps);
#else
    return 1.0;
#endif
}

fn squares_of(token: u32, quads: u32, thread: u32) -> f32 {
    var squares = 0.0;
#if NORM
    for (var quad = thread; quad < quads; quad += THREADS) {
        let values = x[token * quads + quad];
        squares += dot(values, values);
    }
#endif
    return squares;
}

// A quad of a token, times gamma.
fn gained(token: u32, quads: u32, quad: u32) -> vec4<f32> {
    return x[token * quads + quad]${" * gamma[quad]" * NORM};
}

// A group of a token, but for the norm's factor. It adds to `squares`.
fn quantized(token: u32, quads: u32, group: u32, squares: ptr<function, f32>) -> Int8Group {
    // Magnitudes are compared as integers, among which a NaN is the largest and so survives.
    var peaks = vec4(0u);
#for i in range(8)
    let plain${i} = x[token * quads + 8u * group + ${i}u];
    *squares += dot(plain${i}, plain${i});
    let quad${i} = plain${i}${" * gamma[8u * group + %du]" % i * NORM};
    peaks = max(peaks, bitcast<vec4<u32>>(quad${i}) & vec4(0x7fffffffu));
#endfor
    let peak = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    let inverse = select(0.0, 127.0 / peak, peak > 1e-36);
    var sums = vec4(0.0);
#for i in range(8)
    let rounded${i} = round(quad${i} * inverse);
    let word${i} = pack4xI8(vec4<i32>(rounded${i}));
    sums += rounded${i};
#endfor
    let scale = peak / 127.0;
    return Int8Group(vec4(word0, word1, word2, word3), vec4(word4, word5, word6, word7), scale, scale * total(sums));
}
