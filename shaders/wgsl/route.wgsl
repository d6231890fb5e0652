// Chooses the `choices` largest of each token's logits, and gives them softmax weights.
// A workgroup owns a token. Each thread ranks OWNED experts, by counting those that beat them.

var<storage, read> logits: array<f32>;
var<storage, read_write> ids: array<u32>;
var<storage, read_write> shares: array<f32>;

#include "include/entry.wgsl"
#include "include/workgroup.wgsl"

var<workgroup> keys: array<vec4<i32>, ${OWNED}u * THREADS / 4u>;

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

#for i in range(OWNED)
    let expert${i} = thread + ${i}u * THREADS;
    let logit${i} = logits[first + min(expert${i}, params.experts - 1u)];
    let key${i} = vec4(key_of(logit${i}));
    var beaten${i} = vec4(0u);
#endfor
    var peaks = keys[0];
    for (var quad = 0u; quad < quads; quad++) {
        let others = keys[quad];
        let numbers = 4u * quad + vec4(0u, 1u, 2u, 3u);
        peaks = max(peaks, others);
#for i in range(OWNED)
        beaten${i} += vec4<u32>((others > key${i}) | ((others == key${i}) & (numbers < vec4(expert${i}))));
#endfor
    }
    let peak_key = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    let peak = select(bitcast<f32>(peak_key), -bitcast<f32>(-peak_key), peak_key < 0);

    var sum = 0.0;
#for i in range(OWNED)
    let rank${i} = dot(beaten${i}, vec4(1u));
    let share${i} = exp(logit${i} - peak);
    let is_chosen${i} = expert${i} < params.experts && rank${i} < params.choices;
    if is_chosen${i} || (expert${i} < params.experts && params.normalize == 0u) { sum += share${i}; }
#endfor
    sum = workgroup_sum(sum, thread);
#for i in range(OWNED)
    if is_chosen${i} {
        ids[token * params.choices + rank${i}] = expert${i};
        shares[token * params.choices + rank${i}] = share${i} / sum;
    }
#endfor
}
