// Adds up the `parts` of each token's product, and applies the epilogue. A thread makes one result.
// The parts are stretches of the columns or, if WEIGHTED, the results of the token's experts.
var<storage, read> partial: array<f32>;

#include "include/entry.wgsl"
#include "include/epilogue.wgsl" "w", EPILOGUE
#if WEIGHTED
#include "include/fault.wgsl"
var<storage, read> ids: array<i32>;
var<storage, read> shares: array<f32>;
#endif

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let token = index / params.w_rows;
    let row = index % params.w_rows;
    if token >= params.tokens { return; }
    var sum = 0.0;
    for (var part = token * params.parts; part < (token + 1u) * params.parts; part++) {
#if WEIGHTED
        if row == 0u && u32(ids[part]) >= params.experts { report(params.check, ids[part]); }
        sum += partial[part * params.w_rows + row] * shares[part];
#else
        sum += partial[part * params.w_rows + row];
#endif
    }
    w_store(token, row, sum, 0.0);
}
