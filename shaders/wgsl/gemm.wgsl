// x @ W.T for many tokens, on int8 activations and packed weights.
//
// A workgroup makes a tile of 16 * TOKENS tokens by 64 rows. For each step along the rows, half
// its threads decode two groups of every row into shared memory, and the others fetch two groups
// of every token. Each of its 16 x 16 threads then multiplies TOKENS tokens by four rows. Those
// lie 16 apart, so that neighbouring threads read neighbouring banks and store adjacent values,
// and so that a short tile skips the tokens that it lacks.
//
// Where there are too few tiles to fill a GPU, `splits` workgroups take `span` columns each, and
// finish.wgsl adds up their results.
const TOKENS = ${TOKENS}u;
const ROWS = 4u;
const LANES = 16u;
const TILE_TOKENS = LANES * TOKENS;
const TILE_ROWS = LANES * ROWS;
const DEPTH = 2u;

var<storage, read> x_values: array<vec4<u32>>;
var<storage, read> x_scales: array<vec2<f32>>;

#include "include/entry.wgsl"
#include "include/unit.wgsl"
#include "include/int8.wgsl"
#include "include/tokens.wgsl"
#include "include/weights.wgsl" "w", FORMAT
#include "include/int8_dot.wgsl" "w"
#include "include/epilogue.wgsl" "w", EPILOGUE
#include "include/store_tile.wgsl"

// By sixteens, so that the check of a thread's one index serves all its reads.
var<workgroup> weight_tile: array<array<array<Unit, LANES>, ROWS>, DEPTH>;
var<workgroup> token_tile: array<array<array<Int8Group, LANES>, TOKENS>, DEPTH>;

// `line` is the row of the weights, or of x, that this thread stages.
fn stage(line: u32, first_group: u32, thread: u32) {
    let groups = params.columns / 32u;
    let depth = thread % DEPTH;
    let group = min(first_group + depth, groups - 1u);
    let item = thread / DEPTH;
    if item < TILE_ROWS {
        let unit = line * groups + group;
        weight_tile[depth][item / LANES][item % LANES] = w_decode(w_header(unit), unit);
    } else if item < TILE_ROWS + TILE_TOKENS {
        let low = 2u * line * groups + group;
        let scales = x_scales[line * groups + group];
        token_tile[depth][item / LANES - ROWS][item % LANES] = Int8Group(x_values[low], x_values[low + groups], scales.x, scales.y);
    }
}

// Adds one of the staged groups to a thread's sums.
fn multiply(depth: u32, tokens: Tokens, thread: u32, sums: ptr<function, array<vec4<f32>, TOKENS>>) {
    var weights: array<Unit, ROWS>;
    #pragma unroll
    for (var r = 0u; r < ROWS; r++) { weights[r] = weight_tile[depth][r][thread % LANES]; }
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        if (t == 1u || t == 2u) && tokens.count <= t * LANES { return; }
        let products = w_dot(weights, token_tile[depth][t][thread / LANES]);
        (*sums)[t] += vec4(products[0], products[1], products[2], products[3]);
    }
}

fn run(group: u32, thread: u32) {
    // Workgroups for different tokens of the same rows are neighbours, and share them in cache.
    let tokens = tokens_of(group % params.token_tiles);
    if tokens.count == 0u { return; }
    let split = group / params.token_tiles % params.splits;
    let first_row = group / params.token_tiles / params.splits * TILE_ROWS;
    let end = min(params.columns, (split + 1u) * params.span) / 32u;
    let item = thread / DEPTH;
    let line = select(source(tokens, item - TILE_ROWS), stored_row(first_row + item, params.w_rows), item < TILE_ROWS);

    var sums: array<vec4<f32>, TOKENS>;
    for (var first_group = split * params.span / 32u; first_group < end; first_group += DEPTH) {
        stage(line, first_group, thread);
        workgroupBarrier();
        for (var depth = 0u; depth < min(DEPTH, end - first_group); depth++) {
            multiply(depth, tokens, thread, &sums);
        }
        workgroupBarrier();
    }

    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        store(tokens, thread / LANES + t * LANES, 0u, split, first_row + thread % LANES, sums[t]);
    }
}
