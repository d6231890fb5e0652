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
#set W, FORMAT, EPILOGUE = MATRIX
struct Params {
    groups: u32,
    token_tiles: u32,
    columns: u32,
    splits: u32,
    span: u32,
#include "include/tokens_params.wgsl"
#include "include/matrix_params.wgsl"
}

const TILE_TOKENS = ${16 * TOKENS}u;
const TILE_ROWS = 64u;
const DEPTH = 2u;

var<storage, read> x_values: array<vec4<u32>>;
var<storage, read> x_scales: array<vec2<f32>>;

#include "include/entry.wgsl"
#include "include/unit.wgsl"
#include "include/int8.wgsl"
#include "include/tokens.wgsl"
#include "include/weights.wgsl"
#include "include/int8_dot.wgsl" ROWS = 4
#include "include/epilogue.wgsl"

// By sixteens, so that the check of a thread's one index serves all its reads.
var<workgroup> weight_tile: array<array<array<Unit, 16>, 4>, DEPTH>;
var<workgroup> token_tile: array<array<array<Int8Group, 16>, ${TOKENS}>, DEPTH>;

// `line` is the row of the weights, or of x, that this thread stages.
fn stage(line: u32, first_group: u32, thread: u32) {
    let groups = params.columns / 32u;
    let depth = thread % DEPTH;
    let group = min(first_group + depth, groups - 1u);
    let item = thread / DEPTH;
    if item < TILE_ROWS {
        let unit = line * groups + group;
        weight_tile[depth][item / 16u][item % 16u] = w_decode(w_header(unit), unit);
    } else if item < TILE_ROWS + TILE_TOKENS {
        let low = 2u * line * groups + group;
        let scales = x_scales[line * groups + group];
        token_tile[depth][item / 16u - 4u][item % 16u] = Int8Group(x_values[low], x_values[low + groups], scales.x, scales.y);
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
    let my_row = thread % 16u;
    let my_token = thread / 16u;

#for t in range(TOKENS)
    var sums${t} = vec4(0.0);
#endfor
    for (var first_group = split * params.span / 32u; first_group < end; first_group += DEPTH) {
        stage(line, first_group, thread);
        workgroupBarrier();
        for (var depth = 0u; depth < min(DEPTH, end - first_group); depth++) {
#for r in range(4)
            let w${r} = weight_tile[depth][${r}][my_row];
#endfor
#for t in range(TOKENS)
#if t in (1, 2)
            if tokens.count <= ${16 * t}u { continue; }
#endif
            let products${t} = w_dot(w0, w1, w2, w3, token_tile[depth][${t}][my_token]);
            sums${t} += vec4(products${t}[0], products${t}[1], products${t}[2], products${t}[3]);
#endfor
        }
        workgroupBarrier();
    }

#for t in range(TOKENS)
    store(tokens, my_token + ${16 * t}u, split, first_row + my_row, sums${t});
#endfor
}

#include "include/store_tile.wgsl" LANES = 16; BATCHED = False
