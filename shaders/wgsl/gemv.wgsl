// x @ W.T for up to eight TOKENS in one pass over the weights, which is what bounds decoding.
//
// A team of LANES threads owns ROWS rows. Its lanes take adjacent runs of RUN units along a row,
// so that with a RUN of 1 their 16-byte loads coalesce. Each activation that a thread loads serves
// all its rows, and each unit of weights serves all tokens. A workgroup's teams make a tile.
// A workgroup with several tiles takes consecutive ones, and deals their rows out so that a team's
// next row follows its last in memory. With fewer than TOKENS, it stops after two or four.
//
// MATRICES that read the same x share the launch: their tiles follow each other, or, if GATED,
// each team computes both, and the second's epilogue takes the first's value.
//
// ACTIVATIONS is "int8" (from quantize.wgsl), "inline" (each workgroup normalizes and quantizes x
// into shared memory, which saves a launch) or "f32".
#set VALUES = ROWS * TOKENS
#set PAIRS = [(r, t) for t in range(TOKENS) for r in range(ROWS)]
#set STOPS = [t for t in (2, 4) if t < TOKENS]
#set SUBGROUPS = "subgroups" in FEATURES and LANES > 1 and THREADS % 64 == 0
struct Params {
    groups: u32,
    row_groups: u32,
    columns: u32,
    eps: f32,
#include "include/tokens_params.wgsl"
#for W, _, EPILOGUE in MATRICES
#include "include/matrix_params.wgsl"
    ${W}_tiles_end: u32,
#endfor
}

const LANES = ${LANES}u;
const ROWS = ${ROWS}u;
const TEAMS = THREADS / LANES;
const TILE_TOKENS = ${TOKENS}u;

#include "include/entry.wgsl"
#include "include/unit.wgsl"
#include "include/int8.wgsl"
#include "include/tokens.wgsl"
#include "include/team.wgsl"

// Only the kernels of a single token are compiled for each length of row.
fn columns() -> u32 { return ${"%du" % COLUMNS if COLUMNS else "params.columns"}; }

#if ACTIVATIONS == "int8"
var<storage, read> x_values: array<vec4<u32>>;
var<storage, read> x_scales: array<vec2<f32>>;
#else
#include "include/prepare.wgsl"
var<private> factors: array<f32, ${TOKENS}>;
#endif
#if ACTIVATIONS == "inline"
var<workgroup> x_values: array<vec4<u32>, ${2 * TOKENS * COLUMNS // 32}>;
var<workgroup> x_scales: array<vec2<f32>, ${TOKENS * COLUMNS // 32}>;
#endif

#if ACTIVATIONS != "f32"
fn activations(token: u32, group: u32) -> Int8Group {
    let groups = columns() / 32u;
    let scales = x_scales[token * groups + group];
    let low = 2u * token * groups + group;
    return Int8Group(x_values[low], x_values[low + groups], scales.x, scales.y);
}
#endif

#for W, FORMAT, EPILOGUE in MATRICES
#include "include/weights.wgsl"
#include "include/epilogue.wgsl"
#if ACTIVATIONS != "f32"
#include "include/int8_dot.wgsl"
#endif

// A thread's share of its team's sums, by token and then by row.
fn ${W}_sums(first_row: u32, row_step: u32, tokens: Tokens, thread: u32) -> Sums {
    const RUN = ${min(RUN, BLOCK)}u;
    let units = columns() / ${4 * QUADS}u;
#for r in range(ROWS)
    let start${r} = stored_row(first_row + ${r}u * row_step, params.${W}_rows) * units;
#endfor
#for t in range(TOKENS)
    let token${t} = ${"%du" % t if ACTIVATIONS == "inline" else "source(tokens, %du)" % t};
#endfor
#for r, t in PAIRS
    var sum${r}_${t} = 0.0;
#endfor
    // The loops test at the bottom. A driver that masks lanes would run a body once more to leave it.
    var unit = thread % LANES * RUN;
    if unit < units { loop {
#for r in range(ROWS)
        let header${r} = ${W}_header(start${r} + unit);
#endfor
        ${"loop " * (min(RUN, BLOCK) > 1)}{
#for r in range(ROWS)
            let weights${r} = ${W}_decode(header${r}, start${r} + unit);
#endfor
#if ACTIVATIONS == "f32"
            for (var quad = 0u; quad < ${QUADS}u; quad++) {
#for r in range(ROWS)
                let floats${r} = ${W}_floats(weights${r}, quad);
#endfor
#endif
#for t in range(TOKENS)
#if t in STOPS
            if tokens.count > ${t}u {
#endif
#if ACTIVATIONS == "f32"
                let x${t} = gained(token${t}, columns() / 4u, ${QUADS}u * unit + quad);
#for r in range(ROWS)
                sum${r}_${t} += dot(floats${r}, x${t});
#endfor
#else
                let products${t} = ${W}_dot(${"".join("weights%d, " % r for r in range(ROWS))}activations(token${t}, unit));
#for r in range(ROWS)
                sum${r}_${t} += products${t}[${r}];
#endfor
#endif
#endfor
#for _ in range(len(STOPS) + (ACTIVATIONS == "f32"))
            }
#endfor
            unit++;
#if min(RUN, BLOCK) > 1
            if unit % RUN == 0u { break; }
#endif
        }
        unit += (LANES - 1u) * RUN;
        if unit >= units { break; }
    } }
    var sums: Sums;
#for r, t in PAIRS
    sums[${t * ROWS + r}] = sum${r}_${t}${" * factors[%d]" % t if NORM else ""};
#endfor
    return sums;
}

#if EPILOGUE.stores
fn ${W}_rows(first_row: u32, row_step: u32, tokens: Tokens, thread: u32, subgroup_size: u32) {
#if GATED
    let gates = across_team(w0_sums(first_row, row_step, tokens, thread), thread, subgroup_size);
#endif
    let sums = across_team(${W}_sums(first_row, row_step, tokens, thread), thread, subgroup_size);
#for k in range(OWNED)
    {
        let index = ${k * LANES}u + thread % LANES;
        let row = first_row + index % ROWS * row_step;
        if index / ROWS < tokens.count && row < params.${W}_rows {
            let token = slot(tokens, index / ROWS);
            ${W}_store(token, row, sums[${k}]${", w0_added(token, row, gates[%d])" % k * GATED});
        }
    }
#endfor
}
#endif
#endfor

fn run(group: u32, thread: u32${", subgroup_size: u32" * SUBGROUPS}) {
    // Workgroups for different tokens of the same rows are neighbours, and share them in cache.
    let passes = params.groups / params.row_groups;
    let tokens = tokens_of(group % passes);
#if EXPERTS
    if tokens.count == 0u { return; }
#endif

#if ACTIVATIONS == "inline" or NORM
    let quads = columns() / 4u;
    for (var t = 0u; t < TILE_TOKENS; t++) {
#if ACTIVATIONS == "f32"
        let squares = squares_of(source(tokens, t), quads, thread);
#else
        let groups = quads / 8u;
        var squares = 0.0;
        for (var unit = thread; unit < groups; unit += THREADS) {
            let packed = quantized(source(tokens, t), quads, unit, &squares);
            x_values[2u * t * groups + unit] = packed.low;
            x_values[(2u * t + 1u) * groups + unit] = packed.high;
            x_scales[t * groups + unit] = vec2(packed.scale, packed.sum);
        }
#endif
        let factor = norm_factor(squares, quads, thread);
#for t in range(TOKENS)
        if t == ${t}u { factors[${t}] = factor; }
#endfor
    }
#if not NORM
    workgroupBarrier();  // The norm has barriers of its own.
#endif
#endif

    let turns = ceil_div(params.${W}_tiles_end, params.row_groups);
    let my_tiles = (group / passes + vec2(0u, 1u)) * turns;
#set begin = "0u"
#for W, _, _ in MATRICES[GATED:]
    {
        let tiles = clamp(my_tiles, vec2(${begin}), vec2(params.${W}_tiles_end)) - ${begin};
        let count = tiles.y - tiles.x;
        for (var turn = 0u; turn < count; turn++) {
            let first_row = (tiles.x * TEAMS + thread / LANES * count) * ROWS + turn;
            ${W}_rows(first_row, count, tokens, thread, ${"subgroup_size" if SUBGROUPS else "0u"});
        }
    }
#set begin = "params.%s_tiles_end" % W
#endfor
}
