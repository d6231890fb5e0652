// The part of gemv.wgsl that each of its matrices has to itself. A team's ROWS rows begin at
// `first_row`, and lie `row_step` apart. Sums are by token and then by row.
#takes W, FORMAT, EPILOGUE
#include "include/weights.wgsl" W, FORMAT
#include "include/epilogue.wgsl" W, EPILOGUE

// `add_unit` adds one unit of each row, times each token. A short tile stops after two or four.
#if ACTIVATIONS == "f32"
fn ${W}_add_quad(floats: array<vec4<f32>, ROWS>, quad: u32, tokens: Tokens, sums: ptr<function, Sums>) {
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        if (t == 2u || t == 4u) && tokens.count <= t { return; }
        let values = gained(x_rows[t], columns() / 4u, quad);
        #pragma unroll
        for (var r = 0u; r < ROWS; r++) { (*sums)[t * ROWS + r] += dot(floats[r], values); }
    }
}

fn ${W}_add_unit(weights: array<Unit, ROWS>, unit: u32, tokens: Tokens, sums: ptr<function, Sums>) {
    for (var quad = 0u; quad < ${W}_QUADS; quad++) {
        var floats: array<vec4<f32>, ROWS>;
        #pragma unroll
        for (var r = 0u; r < ROWS; r++) { floats[r] = ${W}_floats(weights[r], quad); }
        ${W}_add_quad(floats, unit * ${W}_QUADS + quad, tokens, sums);
    }
}
#else
#include "include/int8_dot.wgsl" W

fn ${W}_add_unit(weights: array<Unit, ROWS>, unit: u32, tokens: Tokens, sums: ptr<function, Sums>) {
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        if (t == 2u || t == 4u) && tokens.count <= t { return; }
        let products = ${W}_dot(weights, int8_activations(x_rows[t], unit));
        #pragma unroll
        for (var r = 0u; r < ROWS; r++) { (*sums)[t * ROWS + r] += products[r]; }
    }
}
#endif

// A thread's share of its team's sums.
fn ${W}_sums(first_row: u32, row_step: u32, tokens: Tokens, thread: u32) -> Sums {
    // The units of a run share a header.
    const RUN_UNITS = min(RUN, ${W}_BLOCK);
    let units = columns() / (4u * ${W}_QUADS);
    var starts: array<u32, ROWS>;
    #pragma unroll
    for (var r = 0u; r < ROWS; r++) { starts[r] = stored_row(first_row + r * row_step, params.${W}_rows) * units; }

    // The loops test at the bottom. A driver that masks lanes would run a body once more to leave it.
    var sums: Sums;
    var unit = thread % LANES * RUN_UNITS;
    if unit < units {
        loop {
            var headers: array<Header, ROWS>;
            #pragma unroll
            for (var r = 0u; r < ROWS; r++) { headers[r] = ${W}_header(starts[r] + unit); }
            loop {
                var weights: array<Unit, ROWS>;
                #pragma unroll
                for (var r = 0u; r < ROWS; r++) { weights[r] = ${W}_decode(headers[r], starts[r] + unit); }
                ${W}_add_unit(weights, unit, tokens, &sums);
                unit++;
                if unit % RUN_UNITS == 0u { break; }
            }
            unit += (LANES - 1u) * RUN_UNITS;
            if unit >= units { break; }
        }
    }
    #pragma unroll
    for (var i = 0u; i < TOKENS * ROWS; i++) { sums[i] *= norm_factors[i / ROWS]; }
    return sums;
}

#if EPILOGUE.stores
fn ${W}_multiply_rows(first_row: u32, row_step: u32, tokens: Tokens, thread: u32, subgroup_size: u32) {
#if GATED
    let gates = across_team(w0_sums(first_row, row_step, tokens, thread), thread, subgroup_size);
#endif
    let sums = across_team(${W}_sums(first_row, row_step, tokens, thread), thread, subgroup_size);
    #pragma unroll
    for (var k = 0u; k < OWNED; k++) {
        let index = k * LANES + thread % LANES;
        let row = first_row + index % ROWS * row_step;
        if index / ROWS < tokens.count && row < params.${W}_rows {
            let token = slot(tokens, index / ROWS);
            ${W}_store(token, row, sums[k], ${"w0_added(token, row, gates[k])" if GATED else "0.0"});
        }
    }
}

// Those of a workgroup's `tiles` that are this matrix's. Their rows are dealt out so that a team's
// next row follows its last in memory.
fn ${W}_multiply_tiles(tiles: vec2<u32>, tokens: Tokens, thread: u32, subgroup_size: u32) {
    let mine = clamp(tiles, vec2(params.${W}_tiles_begin), vec2(params.${W}_tiles_end)) - params.${W}_tiles_begin;
    let count = mine.y - mine.x;
    for (var turn = 0u; turn < count; turn++) {
        let first_row = (mine.x * TEAMS + thread / LANES * count) * ROWS + turn;
        ${W}_multiply_rows(first_row, count, tokens, thread, subgroup_size);
    }
}
#endif
