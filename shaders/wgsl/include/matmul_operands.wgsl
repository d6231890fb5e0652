// The operands of matmul.wgsl, which are zero past the last column. A block is four columns of a
// thread's four rows of the right operand. It comes from memory, or from a tile that was staged.
#set IS_WEIGHTS = FORMAT not in ("plain", "image")
// A step can pass the end of a row, unless rows are whole steps. Quantized rows are whole groups.
#set WHOLE_STEPS = ALIGNED and not (STAGED and FORMAT in ("plain", "image", "f32", "f16", "bf16"))
#if WHOLE_STEPS
fn bounded(values: vec4<f32>, columns: vec4<u32>) -> vec4<f32> { return values; }
fn within(column: u32, count: u32) -> u32 { return column; }
#else
fn bounded(values: vec4<f32>, columns: vec4<u32>) -> vec4<f32> {
    return select(vec4(0.0), values, columns < vec4(params.columns));
}

// The nearest column from which `count` can be read.
fn within(column: u32, count: u32) -> u32 { return min(column, params.columns - count); }
#endif

// `left` is a quad of the row of x that begins at `start`.
#if ALIGNED
var<storage, read> x: array<vec4<f32>>;

fn left(start: u32, column: u32) -> vec4<f32> {
    return bounded(x[(start + within(column, 4u)) / 4u], vec4(column));
}
#else
var<storage, read> x: array<f32>;

fn left(start: u32, column: u32) -> vec4<f32> {
    var quad: vec4<f32>;
    #pragma unroll
    for (var i = 0u; i < 4u; i++) { quad[i] = x[start + within(column + i, 1u)]; }
    return bounded(quad, column + vec4(0u, 1u, 2u, 3u));
}
#endif

#if IS_WEIGHTS
#include "include/unit.wgsl"
#include "include/weights.wgsl" "w", FORMAT

var<private> tile_start: u32;

fn choose_right(batch: u32, first_row: u32, lane: u32) { tile_start = first_row; }

// A quad of one of the tile's rows.
fn right(row: u32, column: u32) -> vec4<f32> {
    let start = stored_row(tile_start + row, params.w_rows) * params.columns;
#if ALIGNED
    return bounded(w_aligned(start + within(column, 4u)), vec4(column));
#else
    return bounded(w_unaligned(start + within(column, 1u), params.columns - within(column, 1u)), vec4(column));
#endif
}

#if STAGED
// By sixteens of rows, quad of columns, and row.
var<workgroup> right_tile: array<array<array<vec4<f32>, 18>, 4>, 4>;

fn stage_right(column: u32, thread: u32) {
    let row = thread / 4u;
    right_tile[row / 16u][thread % 4u][row % 16u] = right(row, column + thread % 4u * 4u);
}

fn staged_block(quad: u32, lane: u32) -> mat4x4<f32> {
    return transpose(mat4x4(right_tile[0][quad][lane], right_tile[1][quad][lane], right_tile[2][quad][lane], right_tile[3][quad][lane]));
}
#else
fn direct_block(column: u32, lane: u32) -> mat4x4<f32> {
    let rows = lane + LANES * vec4(0u, 1u, 2u, 3u);
    return transpose(mat4x4(right(rows.x, column), right(rows.y, column), right(rows.z, column), right(rows.w, column)));
}
#endif
#else
#include "include/strided.wgsl" "w"

var<storage, read> w: array<f32>;
var<private> matrix_start: u32;

#if FORMAT == "image"
#include "include/image.wgsl"
#else
var<private> my_rows: vec4<u32>;

fn choose_rows(rows: vec4<u32>) { my_rows = rows; }

fn across_rows(start: u32, column: u32) -> vec4<f32> {
    let at = start + column * params.w_rows + my_rows;
    return vec4(w[at.x], w[at.y], w[at.z], w[at.w]);
}
#endif

fn choose_right(batch: u32, first_row: u32, lane: u32) {
    matrix_start = w_offset(batch);
    choose_rows(min(first_row + lane + LANES * vec4(0u, 1u, 2u, 3u), vec4(params.w_rows - 1u)));
}

// A column of this thread's rows.
fn right(column: u32) -> vec4<f32> { return bounded(across_rows(matrix_start, within(column, 1u)), vec4(column)); }

#if STAGED
// By column and lane.
var<workgroup> right_tile: array<array<vec4<f32>, 16>, 16>;

fn stage_right(column: u32, thread: u32) {
    right_tile[thread / LANES][thread % LANES] = right(column + thread / LANES);
}

fn staged_block(quad: u32, lane: u32) -> mat4x4<f32> {
    let first = 4u * quad;
    return mat4x4(right_tile[first][lane], right_tile[first + 1u][lane], right_tile[first + 2u][lane], right_tile[first + 3u][lane]);
}
#else
fn direct_block(column: u32, lane: u32) -> mat4x4<f32> {
    return mat4x4(right(column), right(column + 1u), right(column + 2u), right(column + 3u));
}
#endif
#endif
