// The gated delta rule. For each token and value head, with q and k of unit length:
//   S *= decay;  S += outer(k, (v - k . S) * gate);  out = q . S / sqrt(KEY_DIM)
// A row of `mixed` has the heads of q, of k and of v. `memory` is [slot][head][key quad][column].
//
// A workgroup owns COLUMNS columns of one head's S for one sequence, in registers. LANES threads
// share a column, each with a slice of its rows. It takes CHUNK tokens at a time: it projects S on
// all their k and q at once, and multiplies those with each other. The tokens' effects on each
// other then take a few scalars, with no barrier, and S is updated once.
#set QUADS = KEY_DIM // 4
#set EACH_TOKEN, EACH_QUAD = range(CHUNK), range(QUADS // LANES)

var<storage, read> mixed: array<vec4<f32>>;
var<storage, read> a: array<f32>;
var<storage, read> b: array<f32>;
var<storage, read_write> memory: array<vec4<f32>>;
var<storage, read_write> out: array<f32>;
// WebGPU promises eight storage buffers, so these are uniforms, and the launch before reports.
var<uniform> a_bias: array<vec4<f32>, (HEADS + 3u) / 4u>;
var<uniform> a_scale: array<vec4<f32>, (HEADS + 3u) / 4u>;

fn report(check: u32, value: i32) {}

#include "include/entry.wgsl"
#include "include/runs.wgsl"

const HEADS = ${HEADS}u;
const QUADS = ${QUADS}u;
const CHUNK = ${CHUNK}u;
const COLUMNS = THREADS / ${LANES}u;

// The chunk's k, then its q. The extra quad puts neighbouring rows in different banks.
var<workgroup> vectors: array<array<vec4<f32>, QUADS + 1u>, 2u * CHUNK>;
// Each of them times each k that is no later, and last times itself.
var<workgroup> overlaps: array<array<f32, CHUNK + 1u>, 2u * CHUNK>;
// Each token's decay and gate.
var<workgroup> gates: array<vec2<f32>, CHUNK>;
// Each thread's part of each token's k . S and q . S.
var<workgroup> partial_projections: array<array<vec2<f32>, THREADS>, CHUNK>;

fn gates_of(row: u32, head: u32) -> vec2<f32> {
    let x = a[row * HEADS + head] + a_bias[head / 4u][head % 4u];
    // A GPU's logarithm is poor near 1, and an error in the decay grows with every token.
    let e = exp(-abs(x));
    let softplus = max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e / 3.0)), e < 0.01);
    return vec2(exp(a_scale[head / 4u][head % 4u] * softplus), 1.0 / (1.0 + exp(min(-b[row * HEADS + head], 80.0))));
}

fn run(group: u32, thread: u32) {
    let across = ceil_div(params.value_dim, COLUMNS);
    let head = group / across % HEADS;
    let sequence = group / across / HEADS;
    let team = thread % COLUMNS;
    let lane = ${"thread / COLUMNS" if LANES > 1 else "0u"};
    let is_inside = group % across * COLUMNS + team < params.value_dim;
    let column = min(group % across * COLUMNS + team, params.value_dim - 1u);
    let slice = lane * ${len(EACH_QUAD)}u;

    let first_row = start_of(sequence);
    let rows = max(start_of(sequence + 1u), first_row) - first_row;
    let found = run_of(sequence, first_row, rows);
    for (var token = found.tokens + lane; token < rows && is_inside; token += ${LANES}u) {
        out[((first_row + token) * HEADS + head) * params.value_dim + column] = 0.0;
    }
    if found.tokens == 0u {
        return;
    }

    let row_quads = 2u * params.key_heads * QUADS + HEADS * params.value_dim / 4u;
    let value = 8u * params.key_heads * QUADS + head * params.value_dim + column;
    let slot_quads = HEADS * QUADS * params.value_dim;
    let mine = (head * QUADS + slice) * params.value_dim + column;
#for i in EACH_QUAD
    var state${i} = vec4(0.0);
#endfor
    if !found.is_fresh {
#for i in EACH_QUAD
        state${i} = memory[found.source * slot_quads + mine + ${i}u * params.value_dim];
#endfor
    }

    for (var first = 0u; first < found.tokens; first += CHUNK) {
        // Tokens past the end have no k, and no decay.
        let count = min(found.tokens - first, CHUNK);
        let row = first_row + first;
        for (var item = thread; item < 2u * CHUNK * QUADS; item += THREADS) {
            let token = item / QUADS % CHUNK;
            let vector = head % params.key_heads + select(0u, params.key_heads, item < CHUNK * QUADS);
            var quad = vec4(0.0);
            if token < count { quad = mixed[(row + token) * row_quads + vector * QUADS + item % QUADS]; }
            vectors[item / QUADS][item % QUADS] = quad;
        }
        if thread < CHUNK {
            gates[thread] = select(vec2(1.0, 0.0), gates_of(row + min(thread, count - 1u), head), thread < count);
        }
#for t in EACH_TOKEN
        let value${t} = mixed[(row + min(${t}u, count - 1u)) * row_quads + value / 4u][value % 4u];
#endfor
        workgroupBarrier();

        for (var item = thread; item < 2u * CHUNK * (CHUNK + 1u); item += THREADS) {
            let vector = item % (2u * CHUNK);
            let other = item / (2u * CHUNK);
            if other <= vector % CHUNK || other == CHUNK {
                let partner = select(other, vector, other == CHUNK);
                var products = vec4(0.0);
                for (var i = 0u; i < QUADS; i++) { products += vectors[vector][i] * vectors[partner][i]; }
                overlaps[vector][other] = total(products);
            }
        }
        for (var token = 0u; token < ${"count" if CHUNK > 1 else "1u"}; token++) {
            partial_projections[token][thread] = vec2(
#for vector in ("token", "CHUNK + token")
                total(${" + ".join("state%d * vectors[%s][slice + %du]" % (i, vector, i) for i in EACH_QUAD)}),
#endfor
            );
        }
        workgroupBarrier();

        // After each token, S is `kept` times the old one, plus each k so far times its change.
        var kept = 1.0;
#for t in EACH_TOKEN
        var projection${t} = select(vec2(0.0), ${" + ".join("partial_projections[%d][%du * COLUMNS + team]" % (t, lane) for lane in range(LANES))}, ${t}u < count);
        let gate${t} = gates[${t}];
        kept *= gate${t}.x;
        projection${t} *= kept;
#for earlier in range(t)
        change${earlier} *= gate${t}.x;
        projection${t} += vec2(overlaps[${t}][${earlier}], overlaps[${CHUNK + t}][${earlier}]) * change${earlier};
#endfor
        let unit${t} = inverseSqrt(vec2(overlaps[${t}][CHUNK], overlaps[${CHUNK + t}][CHUNK]) + 1e-6);
        var change${t} = (value${t} - projection${t}.x * unit${t}.x) * gate${t}.y * unit${t}.x;
        if ${t}u < count && lane == ${t % LANES}u && is_inside {
            let projected = projection${t}.y + overlaps[${CHUNK + t}][${t}] * change${t};
            out[((row + ${t}u) * HEADS + head) * params.value_dim + column] = projected * unit${t}.y * ${KEY_DIM ** -0.5};
        }
#endfor
#for i in EACH_QUAD
        state${i} = state${i} * kept + ${" + ".join("vectors[%d][slice + %du] * change%d" % (t, i, t) for t in EACH_TOKEN)};
#endfor
        workgroupBarrier();
    }

    if is_inside {
#for i in EACH_QUAD
        memory[found.slot * slot_quads + mine + ${i}u * params.value_dim] = state${i};
#endfor
    }
}
