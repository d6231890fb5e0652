// Combines the stretches of a split context, and if SINKS, a head's sink: one more stretch, whose
// value is zero. `partial` holds each stretch's own attention, then a quad that starts with its
// peak score and its weight relative to that. A stretch with no keys has a weight of 0, and
// nothing else. A thread makes one quad of a head.

#if SINKS
var<storage, read> sinks: array<f32>;
#endif

#include "include/entry.wgsl"
#include "include/quads.wgsl" "partial", ALIGNED
#include "include/quads.wgsl" "out", ALIGNED, WRITTEN=True

fn stats(stretch: u32) -> vec2<f32> {
    return load_partial(stretch * (params.head_dim + 4u) + params.head_dim, 2u).xy;
}

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index >= params.count {
        return;
    }
    let quads = ceil_div(params.head_dim, 4u);
    let head = index / quads;
    let column = index % quads * 4u;
    let first = head * params.splits;
    let sink = ${"sinks[head % params.heads]" if SINKS else "LOWEST"};
    var peak = max(sink, LOWEST);
    for (var stretch = first; stretch < first + params.splits; stretch++) {
        peak = max(peak, stats(stretch).x);
    }
    var sum = vec4(0.0);
    var weight_sum = ${"exp(sink - peak)" if SINKS else "0.0"};
    for (var stretch = first; stretch < first + params.splits; stretch++) {
        let found = stats(stretch);
        if bitcast<u32>(found.y) != 0u {
            let weight = found.y * exp(found.x - peak);
            sum += weight * load_partial(stretch * (params.head_dim + 4u) + column, params.head_dim - column);
            weight_sum += weight;
        }
    }
    store_out(head * params.head_dim + column, params.head_dim - column, sum / max(weight_sum, 1.0));
}
