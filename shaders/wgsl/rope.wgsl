// Rotary embedding. A thread turns one pair: (2i, 2i + 1) of a head, or (i, i + pairs) if NEOX.

var<storage, read> x: array<f32>;
var<storage, read> positions: array<i32>;
var<storage, read> turns: array<vec2<u32>>;
var<storage, read_write> out: array<f32>;

#include "include/entry.wgsl"
#include "include/fault.wgsl"
#include "include/rotation.wgsl"

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    if index >= params.count {
        return;
    }
    let head = index / params.pairs;
    let pair = index % params.pairs;
    let position = positions[head / params.heads % params.position_count];
    if u32(position) >= params.position_limit {
        report(params.check, position);
    }
    let first = 2u * head * params.pairs + ${"pair" if NEOX else "2u * pair"};
    let second = first + ${"params.pairs" if NEOX else "1u"};
    let turn = rotation(u32(position), turns[pair]);
    out[first] = x[first] * turn.x - x[second] * turn.y;
    out[second] = x[first] * turn.y + x[second] * turn.x;
}
