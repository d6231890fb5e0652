// The float32 product of x, which has `tokens` rows of `columns` values, and a right operand that
// gives each `w_rows` results. By its FORMAT, that is a "plain" (columns, rows) matrix, an "image"
// that x convolves, or (rows, columns) weights in any format. Both may have batch axes.
//
// A thread keeps the sums of TOKENS tokens by four rows, which lie LANES apart so that neighbouring
// threads load and store adjacent values.
//
// If STAGED, 16 x 16 threads make a tile of 16 * TOKENS tokens by 64 rows, and bring both operands
// through shared memory, 16 columns at a step. Otherwise all threads have the same tokens, and
// read memory directly. That suits products with few tokens, and devices whose shared memory is
// no faster than the rest. `splits` and `span` are as in gemm.wgsl.
const TOKENS = ${TOKENS}u;
const LANES = ${16 if STAGED else THREADS}u;
const TEAMS = THREADS / LANES;
const TILE_TOKENS = TOKENS * TEAMS;

#include "include/entry.wgsl"
#include "include/tokens.wgsl"
#include "include/strided.wgsl" "x"
#include "include/epilogue.wgsl" "w", EPILOGUE
#include "include/store_tile.wgsl"
#include "include/matmul_operands.wgsl"

alias Sums = array<vec4<f32>, TOKENS>;

// sums + block * quad, in sixteen instructions.
fn added(sums: vec4<f32>, block: mat4x4<f32>, quad: vec4<f32>) -> vec4<f32> {
    return fma(block[3], quad.wwww, fma(block[2], quad.zzzz, fma(block[1], quad.yyyy, fma(block[0], quad.xxxx, sums))));
}

#if STAGED
// The columns of a step, and the rows of x that a thread loads.
const STEP = 16u;
const LOADED = TOKENS / 4u;

// A team or a lane has an axis of its own, so that the check of that one index serves all reads.
// x is by sixteens of tokens, token, and quad of columns.
var<workgroup> left_tile: array<array<array<vec4<f32>, 4>, 16>, TOKENS>;

fn loaded_token(i: u32, thread: u32) -> u32 { return 64u * i + thread / 4u; }

// A short tile stops after two or four of a thread's tokens.
fn add_staged_quad(quad: u32, tokens: Tokens, thread: u32, sums: ptr<function, Sums>) {
    let block = staged_block(quad, thread % LANES);
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) {
        if (t == 2u || t == 4u) && tokens.count <= 16u * t { return; }
        (*sums)[t] = added((*sums)[t], block, left_tile[t][thread / LANES][quad]);
    }
}

fn add_step(starts: array<u32, LOADED>, column: u32, tokens: Tokens, thread: u32, sums: ptr<function, Sums>) {
    #pragma unroll
    for (var i = 0u; i < LOADED; i++) {
        left_tile[4u * i + thread / 64u][thread / 4u % 16u][thread % 4u] = left(starts[i], column + thread % 4u * 4u);
    }
    stage_right(column, thread);
    workgroupBarrier();
    #pragma unroll
    for (var quad = 0u; quad < 4u; quad++) { add_staged_quad(quad, tokens, thread, sums); }
    workgroupBarrier();
}
#else
const STEP = 4u;
const LOADED = TOKENS;

fn loaded_token(i: u32, thread: u32) -> u32 { return i; }

fn add_step(starts: array<u32, LOADED>, column: u32, tokens: Tokens, thread: u32, sums: ptr<function, Sums>) {
    let block = direct_block(column, thread);
    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) { (*sums)[t] = added((*sums)[t], block, left(starts[t], column)); }
}
#endif

fn run(group: u32, thread: u32) {
    // Workgroups for different tokens of the same rows are neighbours, and share them in cache.
    let tokens = tokens_of(group % params.token_tiles);
    if tokens.count == 0u { return; }
    let split = group / params.token_tiles % params.splits;
    let tile = group / params.token_tiles / params.splits;
    let row_tiles = ceil_div(params.w_rows, 4u * LANES);
    let first_row = tile % row_tiles * 4u * LANES;
    let batch = tile / row_tiles;
    let lane = thread % LANES;
    let team = select(0u, thread / LANES, TEAMS > 1u);

    choose_right(batch, first_row, lane);
    var starts: array<u32, LOADED>;
    #pragma unroll
    for (var i = 0u; i < LOADED; i++) { starts[i] = x_offset(batch) + source(tokens, loaded_token(i, thread)) * params.columns; }

    // The loop tests at the bottom. A driver that masks lanes would run its body once more to leave it.
    var sums: Sums;
    var column = split * params.span;
    let end = min(params.columns, column + params.span);
    if column < end {
        loop {
            add_step(starts, column, tokens, thread, &sums);
            column += STEP;
            if column >= end { break; }
        }
    }

    #pragma unroll
    for (var t = 0u; t < TOKENS; t++) { store(tokens, team + t * TEAMS, batch, split, first_row + lane, sums[t]); }
}
