// The gated delta rule. For each token and value head, with q and k of unit length:
//   S *= decay;  S += outer(k, (v - k . S) * gate);  out = q . S / sqrt(KEY_DIM)
// Without DELTA it is Mamba-2's rule, which takes q and k as they are:
//   S *= decay;  S += outer(k, v * gate);  out = q . S
// A row of `mixed` has the heads of q, of k and of v. `memory` is [slot][head][key quad][column].
//
// A workgroup owns COLUMNS columns of one head's S for one sequence, in registers. LANES threads
// share a column, each with a slice of its rows. It takes CHUNK tokens at a time: it projects S on
// all their k and q at once, and multiplies those with each other. The tokens' effects on each
// other then take a few scalars, with no barrier, and S is updated once.

var<storage, read> mixed: array<vec4<f32>>;
var<storage, read> a: array<f32>;
#if DELTA
var<storage, read> b: array<f32>;
#endif
var<storage, read_write> memory: array<vec4<f32>>;
var<storage, read_write> out: array<f32>;
// WebGPU promises eight storage buffers, so these are uniforms, and the launch before reports.
var<uniform> a_bias: array<vec4<f32>, (HEADS + 3u) / 4u>;
var<uniform> a_scale: array<vec4<f32>, (HEADS + 3u) / 4u>;

fn report(check: u32, value: i32) {}

#include "include/entry.wgsl"
#include "include/runs.wgsl"

const HEADS = ${HEADS}u;
const QUADS = ${KEY_DIM // 4}u;
const CHUNK = ${CHUNK}u;
const LANES = ${LANES}u;
const COLUMNS = THREADS / LANES;
// The quads of a column of S that one thread holds.
const SLICE = QUADS / LANES;
const OUTPUT_SCALE = ${KEY_DIM ** -0.5};
alias Slice = array<vec4<f32>, SLICE>;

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
#if DELTA
    let gate = 1.0 / (1.0 + exp(min(-b[row * HEADS + head], 80.0)));
#else
    let gate = softplus;
#endif
    return vec2(exp(a_scale[head / 4u][head % 4u] * softplus), gate);
}

// A thread's slice of S times the same slice of one of the chunk's vectors.
fn projected(state: Slice, vector: u32, slice: u32) -> f32 {
    var sum = state[0] * vectors[vector][slice];
    #pragma unroll
    for (var i = 1u; i < SLICE; i++) { sum += state[i] * vectors[vector][slice + i]; }
    return total(sum);
}

// A token's k . S and q . S for a team's column, from the parts of all its lanes.
fn projections(token: u32, team: u32) -> vec2<f32> {
    var sum = partial_projections[token][team];
    #pragma unroll
    for (var lane = 1u; lane < LANES; lane++) { sum += partial_projections[token][lane * COLUMNS + team]; }
    return sum;
}

fn run(group: u32, thread: u32) {
    let across = ceil_div(params.value_dim, COLUMNS);
    let head = group / across % HEADS;
    let sequence = group / across / HEADS;
    let team = thread % COLUMNS;
    let lane = select(0u, thread / COLUMNS, LANES > 1u);
    let is_inside = group % across * COLUMNS + team < params.value_dim;
    let column = min(group % across * COLUMNS + team, params.value_dim - 1u);
    let slice = lane * SLICE;

    let first_row = start_of(sequence);
    let rows = max(start_of(sequence + 1u), first_row) - first_row;
    let found = run_of(sequence, first_row, rows);
    for (var token = found.tokens + lane; token < rows && is_inside; token += LANES) {
        out[((first_row + token) * HEADS + head) * params.value_dim + column] = 0.0;
    }
    if found.tokens == 0u {
        return;
    }

    let row_quads = params.channels / 4u;
    let key_head = head / params.key_stride % params.key_heads;
    let value = params.v_offset + head * params.value_dim + column;
    let slot_quads = HEADS * QUADS * params.value_dim;
    let mine = (head * QUADS + slice) * params.value_dim + column;
    var state: Slice;
    if !found.is_fresh {
        #pragma unroll
        for (var i = 0u; i < SLICE; i++) { state[i] = memory[found.source * slot_quads + mine + i * params.value_dim]; }
    }

    for (var first = 0u; first < found.tokens; first += CHUNK) {
        // Tokens past the end have no k, and no decay.
        let count = min(found.tokens - first, CHUNK);
        let row = first_row + first;
        for (var item = thread; item < 2u * CHUNK * QUADS; item += THREADS) {
            let token = item / QUADS % CHUNK;
            let start = select(params.q_offset, params.k_offset, item < CHUNK * QUADS) / 4u + key_head * QUADS;
            var quad = vec4(0.0);
            if token < count { quad = mixed[(row + token) * row_quads + start + item % QUADS]; }
            vectors[item / QUADS][item % QUADS] = quad;
        }
        if thread < CHUNK {
            gates[thread] = select(vec2(1.0, 0.0), gates_of(row + min(thread, count - 1u), head), thread < count);
        }
        var values: array<f32, CHUNK>;
        #pragma unroll
        for (var t = 0u; t < CHUNK; t++) { values[t] = mixed[(row + min(t, count - 1u)) * row_quads + value / 4u][value % 4u]; }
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
        for (var token = 0u; token < select(count, 1u, CHUNK == 1u); token++) {
            partial_projections[token][thread] = vec2(projected(state, token, slice), projected(state, CHUNK + token, slice));
        }
        workgroupBarrier();

        // After each token, S is `kept` times the old one, plus each k so far times its change.
        // Pairs are for k and for q.
        var kept = 1.0;
        var changes: array<f32, CHUNK>;
        #pragma unroll
        for (var t = 0u; t < CHUNK; t++) {
            let decay = gates[t].x;
            let gate = gates[t].y;
            kept *= decay;
            var projection = select(vec2(0.0), projections(t, team), t < count) * kept;
            #pragma unroll
            for (var earlier = 0u; earlier < t; earlier++) {
                changes[earlier] *= decay;
                projection += vec2(overlaps[t][earlier], overlaps[CHUNK + t][earlier]) * changes[earlier];
            }
#if DELTA
            let to_unit = inverseSqrt(vec2(overlaps[t][CHUNK], overlaps[CHUNK + t][CHUNK]) + 1e-6);
            changes[t] = (values[t] - projection.x * to_unit.x) * gate * to_unit.x;
            let output_scale = to_unit.y * OUTPUT_SCALE;
#else
            changes[t] = values[t] * gate;
            let output_scale = 1.0;
#endif
            if t < count && lane == t % LANES && is_inside {
                let result = projection.y + overlaps[CHUNK + t][t] * changes[t];
                out[((row + t) * HEADS + head) * params.value_dim + column] = result * output_scale;
            }
        }
        #pragma unroll
        for (var i = 0u; i < SLICE; i++) {
            state[i] *= kept;
            #pragma unroll
            for (var t = 0u; t < CHUNK; t++) { state[i] += vectors[t][slice + i] * changes[t]; }
        }
        workgroupBarrier();
    }

    if is_inside {
        #pragma unroll
        for (var i = 0u; i < SLICE; i++) { memory[found.slot * slot_quads + mine + i * params.value_dim] = state[i]; }
    }
}
