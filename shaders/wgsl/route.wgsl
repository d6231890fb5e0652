// Chooses the `choices` largest of each token's logits, and gives them softmax weights.
// A workgroup owns a token. Each thread ranks OWNED experts, by counting those that beat them.

var<storage, read> logits: array<f32>;
var<storage, read_write> ids: array<u32>;
var<storage, read_write> shares: array<f32>;

#include "include/entry.wgsl"
#include "include/workgroup.wgsl"

const OWNED = ${OWNED}u;

var<workgroup> keys: array<vec4<i32>, OWNED * THREADS / 4u>;

// Integers that sort as the floats do. A NaN is the largest, and so reaches the weights.
fn key_of(logit: f32) -> i32 {
    let magnitude = bitcast<i32>(logit) & 0x7fffffff;
    return select(magnitude, -magnitude, bitcast<i32>(logit) < 0 && !is_nan(logit));
}

fn run(token: u32, thread: u32) {
    let first = token * params.experts;
    let quads = ceil_div(params.experts, 4u);
    if thread < quads {
        let at = first + min(4u * thread + vec4(0u, 1u, 2u, 3u), vec4(params.experts - 1u));
        let found = vec4(key_of(logits[at.x]), key_of(logits[at.y]), key_of(logits[at.z]), key_of(logits[at.w]));
        keys[thread] = select(vec4(-0x7fffffff), found, 4u * thread + vec4(0u, 1u, 2u, 3u) < vec4(params.experts));
    }
    workgroupBarrier();

    var mine: array<f32, OWNED>;
    #pragma unroll
    for (var i = 0u; i < OWNED; i++) { mine[i] = logits[first + min(i * THREADS + thread, params.experts - 1u)]; }
    var beaten: array<vec4<u32>, OWNED>;
    var peaks = keys[0];
    for (var quad = 0u; quad < quads; quad++) {
        let others = keys[quad];
        let numbers = 4u * quad + vec4(0u, 1u, 2u, 3u);
        peaks = max(peaks, others);
        #pragma unroll
        for (var i = 0u; i < OWNED; i++) {
            // Of equal logits, the first expert wins.
            let key = vec4(key_of(mine[i]));
            beaten[i] += vec4<u32>((others > key) | ((others == key) & (numbers < vec4(i * THREADS + thread))));
        }
    }
    let peak_key = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    let peak = select(bitcast<f32>(peak_key), -bitcast<f32>(-peak_key), peak_key < 0);

    var ranks: array<u32, OWNED>;
    var sum = 0.0;
    #pragma unroll
    for (var i = 0u; i < OWNED; i++) {
        ranks[i] = dot(beaten[i], vec4(1u));
        mine[i] = exp(mine[i] - peak);
        let counts = ranks[i] < params.choices || params.normalize == 0u;
        if i * THREADS + thread < params.experts && counts { sum += mine[i]; }
    }
    sum = workgroup_sum(sum, thread);
    #pragma unroll
    for (var i = 0u; i < OWNED; i++) {
        let expert = i * THREADS + thread;
        if expert < params.experts && ranks[i] < params.choices {
            ids[token * params.choices + ranks[i]] = expert;
            shares[token * params.choices + ranks[i]] = mine[i] / sum;
        }
    }
}
