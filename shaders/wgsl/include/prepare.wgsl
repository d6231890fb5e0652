// Prepares float activations for a product: the RMS norm, if NORM, and int8 quantization.
// The norm's factor is one number for a token, so it can wait until after the quantization, or
// after the product. That way x is read once. A row has `quads` quads.
const NORM = ${str(NORM).lower()};

var<storage, read> x: array<vec4<f32>>;

#if NORM
var<storage, read> gamma: array<vec4<f32>>;
#include "include/workgroup.wgsl"

fn gain(quad: u32) -> vec4<f32> { return gamma[quad]; }

// What the norm multiplies a token by, besides gamma, from each thread's share of its `squares`.
// The whole workgroup calls it.
fn norm_factor(squares: f32, quads: u32, thread: u32) -> f32 {
    return inverseSqrt(workgroup_sum(squares, thread) / f32(4u * quads) + params.eps);
}
#else
fn gain(quad: u32) -> vec4<f32> { return vec4(1.0); }
fn norm_factor(squares: f32, quads: u32, thread: u32) -> f32 { return 1.0; }
#endif

// A thread's share of a token's sum of squares.
fn squares_of(token: u32, quads: u32, thread: u32) -> f32 {
    var squares = 0.0;
    for (var quad = thread; quad < quads; quad += THREADS) {
        let values = x[token * quads + quad];
        squares += dot(values, values);
    }
    return squares;
}

// A quad of a token, times gamma.
fn gained(token: u32, quads: u32, quad: u32) -> vec4<f32> { return x[token * quads + quad] * gain(quad); }

// A group of a token, but for the norm's factor. It adds to `squares`.
fn quantized(token: u32, quads: u32, group: u32, squares: ptr<function, f32>) -> Int8Group {
    // Magnitudes are compared as integers, among which a NaN is the largest and so survives.
    var peaks = vec4(0u);
    var values: array<vec4<f32>, 8>;
    #pragma unroll
    for (var i = 0u; i < 8u; i++) {
        let plain = x[token * quads + 8u * group + i];
        *squares += dot(plain, plain);
        values[i] = plain * gain(8u * group + i);
        peaks = max(peaks, bitcast<vec4<u32>>(values[i]) & vec4(0x7fffffffu));
    }
    let peak = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    let inverse = select(0.0, 127.0 / peak, peak > 1e-36);

    var sums = vec4(0.0);
    var halves: array<vec4<u32>, 2>;
    #pragma unroll
    for (var i = 0u; i < 8u; i++) {
        let rounded = round(values[i] * inverse);
        halves[i / 4u][i % 4u] = pack4xI8(vec4<i32>(rounded));
        sums += rounded;
    }
    let scale = peak / 127.0;
    return Int8Group(halves[0], halves[1], scale, scale * total(sums));
}
