// Rows of a matrix in any weight FORMAT, as float32. A thread decodes one quad.
// When the matrix is split, each piece has a launch, which fills the rows that it holds.
var<storage, read> ids: array<i32>;

#include "include/entry.wgsl"
#include "include/fault.wgsl"
#include "include/quads.wgsl" "out", ALIGNED, WRITTEN=True
#include "include/unit.wgsl"
#include "include/weights.wgsl" "w", FORMAT

fn run(group: u32, thread: u32) {
    let quads = ceil_div(params.columns, 4u);
    let index = group * THREADS + thread;
    let item = index / quads;
    if item >= params.count {
        return;
    }
    let column = index % quads * 4u;
    let left = params.columns - column;
    let id = ids[item];
    let row = u32(id) - params.w_first;
    if u32(id) >= params.all_rows {
        report(params.check, id);
        store_out(item * params.columns + column, left, vec4(0.0));
    } else if row < params.w_rows {
        let at = row * params.columns + column;
        store_out(item * params.columns + column, left, ${"w_aligned(at)" if ALIGNED else "w_unaligned(at, left)"});
    }
}
