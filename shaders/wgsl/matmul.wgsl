// The float32 product of x, which has `tokens` rows of `columns` values, and a right operand that
// gives each `rows` results. By its FORMAT, that is a "plain" (columns, rows) matrix, an "image"
// that x convolves, or (rows, columns) weights in any format. Both may have batch axes.
//
// A thread keeps the sums of TOKENS tokens by four rows, which lie LANES apart so that neighbouring
// threads load and store adjacent values.
//
// If STAGED, 16 x 16 threads make a tile of 16 * TOKENS tokens by 64 rows, and bring both operands
// through shared memory, 16 columns at a step. Otherwise all threads have the same tokens, and
// read memory directly. That suits products with few tokens, and devices whose shared memory is
// no faster than the rest. `splits` and `span` are as in gemm.wgsl.
#set W, FORMAT, EPILOGUE = MATRIX
#set IS_WEIGHTS = FORMAT not in ("plain", "image")
#set STRIDED = ["x", "w"]
// Whether a step can pass the end of a row.
#set OVERSHOOTS = not ALIGNED or STAGED and FORMAT in ("plain", "image", "f32", "f16", "bf16")
#set LANES = 16 if STAGED else THREADS
struct Params {
    groups: u32,
    token_tiles: u32,
    columns: u32,
    splits: u32,
    span: u32,
#include "include/tokens_params.wgsl"
#include "include/matrix_params.wgsl"
#include "include/strided_params.wgsl"
#if FORMAT == "image"
#include "include/image_params.wgsl"
#endif
}

const LANES = ${LANES}u;
const TEAMS = THREADS / LANES;
const TILE_TOKENS = ${TOKENS}u * TEAMS;

#include "include/entry.wgsl"
#include "include/tokens.wgsl"
#include "include/strided.wgsl"
#include "include/epilogue.wgsl"
#include "include/store_tile.wgsl" BATCHED = True

// Both operands are zero past the last column.
fn bounded(values: vec4<f32>, columns: vec4<u32>) -> vec4<f32> {
    return ${"select(vec4(0.0), values, columns < vec4(params.columns))" if OVERSHOOTS else "values"};
}

fn within(column: u32) -> u32 {
    return ${"min(column, params.columns - %du)" % (4 if ALIGNED else 1) if OVERSHOOTS else "column"};
}

var<storage, read> x: array<${"vec4<f32>" if ALIGNED else "f32"}>;

// A quad of the row of x that begins at `start`.
fn left(start: u32, column: u32) -> vec4<f32> {
#if ALIGNED
    return bounded(x[(start + within(column)) / 4u], vec4(column));
#else
    let quad = vec4(${", ".join("x[start + within(column + %du)]" % i for i in range(4))});
    return bounded(quad, column + vec4(0u, 1u, 2u, 3u));
#endif
}

#if IS_WEIGHTS
#include "include/unit.wgsl"
#include "include/weights.wgsl"

// A quad of a row.
fn right(row: u32, column: u32) -> vec4<f32> {
    let at = stored_row(row, params.w_rows) * params.columns + within(column);
    return bounded(${"w_aligned(at)" if ALIGNED else "w_unaligned(at, params.columns - within(column))"}, vec4(column));
}
#else
var<storage, read> w: array<f32>;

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

// A column of this thread's rows, in the matrix that begins at `start`.
fn right(start: u32, column: u32) -> vec4<f32> {
    return bounded(across_rows(start, ${"min(column, params.columns - 1u)" if OVERSHOOTS else "column"}), vec4(column));
}
#endif

#if STAGED
// A team or a lane has an axis of its own, so that the check of that one index serves all reads.
// x is by sixteens of tokens, token, and quad of columns.
var<workgroup> left_tile: array<array<array<vec4<f32>, 4>, 16>, ${TOKENS}>;
// Weights are by sixteens of rows, quad of columns, and row. The others are by column and lane.
var<workgroup> right_tile: ${"array<array<array<vec4<f32>, 18>, 4>, 4>" if IS_WEIGHTS else "array<array<vec4<f32>, 16>, 16>"};
#endif

// sums + block * quad, in sixteen instructions.
fn added(sums: vec4<f32>, block: mat4x4<f32>, quad: vec4<f32>) -> vec4<f32> {
    return fma(block[3], quad.wwww, fma(block[2], quad.zzzz, fma(block[1], quad.yyyy, fma(block[0], quad.xxxx, sums))));
}

fn run(group: u32, thread: u32) {
    // Workgroups for different tokens of the same rows are neighbours, and share them in cache.
    let tokens = tokens_of(group % params.token_tiles);
    if tokens.count == 0u { return; }
    let split = group / params.token_tiles % params.splits;
    let tile = group / params.token_tiles / params.splits;
    let row_tiles = ceil_div(params.w_rows, 4u * LANES);
    let first_row = tile % row_tiles * 4u * LANES;
    let batch = tile / row_tiles;
    let end = min(params.columns, (split + 1u) * params.span);
    let lane = thread % LANES;
    let team = ${"thread / LANES" if STAGED else "0u"};
    let item = thread / 4u;
#if not IS_WEIGHTS
    let w_start = w_offset(batch);
    choose_rows(min(first_row + lane + LANES * vec4(0u, 1u, 2u, 3u), vec4(params.w_rows - 1u)));
#endif
    // The rows of x that this thread loads.
#for i in range(TOKENS // 4 if STAGED else TOKENS)
    let start${i} = x_offset(batch) + source(tokens, ${"item + %du" % (64 * i) if STAGED else "%du" % i}) * params.columns;
#endfor
#for t in range(TOKENS)
    var sums${t} = vec4(0.0);
#endfor

    var column = split * params.span;
    if column < end { loop {
#if STAGED
#for i in range(TOKENS // 4)
        left_tile[item / 16u + ${4 * i}u][item % 16u][thread % 4u] = left(start${i}, column + thread % 4u * 4u);
#endfor
#if IS_WEIGHTS
        right_tile[item / 16u][thread % 4u][item % 16u] = right(first_row + item, column + thread % 4u * 4u);
#else
        right_tile[team][lane] = right(w_start, column + team);
#endif
        workgroupBarrier();
#for quad in range(4)
        {
#if IS_WEIGHTS
            let block = transpose(mat4x4(${", ".join("right_tile[%d][%d][lane]" % (r, quad) for r in range(4))}));
#else
            let block = mat4x4(${", ".join("right_tile[%d][lane]" % (4 * quad + i) for i in range(4))});
#endif
#for t in range(TOKENS)
#if t in (2, 4)
            if tokens.count > ${16 * t}u {
#endif
            sums${t} = added(sums${t}, block, left_tile[${t}][team][${quad}]);
#endfor
#for _ in range(TOKENS // 4)
            }
#endfor
        }
#endfor
        workgroupBarrier();
        column += 16u;
#else
#if IS_WEIGHTS
        let block = transpose(mat4x4(${", ".join("right(first_row + lane + %du, column)" % (LANES * r) for r in range(4))}));
#else
        let block = mat4x4(${", ".join("right(w_start, column + %du)" % i for i in range(4))});
#endif
#for t in range(TOKENS)
        sums${t} = added(sums${t}, block, left(start${t}, column));
#endfor
        column += 4u;
#endif
        if column >= end { break; }
    } }

#for t in range(TOKENS)
    store(tokens, team + ${t}u * TEAMS, batch, split, first_row + lane, sums${t});
#endfor
}
