// The gated delta rule. For each token and value head, with q and k of unit length:
//   S *= decay;  S += outer(k, (v - k . S) * gate);  out = q . S / sqrt(KEY_DIM)
// Without DELTA it is Mamba-2's rule, which takes q and k as they are:
//   S *= decay;  S += outer(k, v * gate);  out = q . S
// A row of `mixed` has the heads of q, of k and of v. `memory` is [slot][head][key quad][column].
//
// A block owns COLUMNS columns of one head's S for one sequence, in registers. LANES threads share
// a column, each with a slice of its rows. It takes CHUNK tokens at a time: it projects S on all
// their k and q at once, and multiplies those with each other. The tokens' effects on each other
// then take a few scalars, with no barrier, and S is updated once.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/runs.cu"

constexpr u32 HEADS = ${HEADS}, QUADS = ${KEY_DIM // 4}, CHUNK = ${CHUNK}, LANES = ${LANES};
constexpr u32 COLUMNS = THREADS / LANES, SLICE = QUADS / LANES;

__device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

#buffer const float4* mixed
#buffer const float* a
#if DELTA
#buffer const float* b
#endif
#buffer const float* a_bias
#buffer const float* a_scale
#buffer float4* memory
#buffer float* out

extern "C" __global__ void __launch_bounds__(THREADS) delta(${parameters()}) {
    follow_earlier_kernels();
    // The chunk's k, then its q. The extra quad puts neighbouring rows in different banks.
    __shared__ float4 vectors[2 * CHUNK][QUADS + 1];
    // Each of them times each k that is no later, and last times itself.
    __shared__ float overlaps[2 * CHUNK][CHUNK + 1];
    // Each token's decay and gate, and each thread's part of its k . S and q . S.
    __shared__ float2 gates[CHUNK], partial_projections[CHUNK][THREADS];

    const auto runs = THE_RUNS;
    const u32 across = ceil_div(value_dim, COLUMNS), head = blockIdx.x / across % HEADS, sequence = blockIdx.x / across / HEADS;
    const u32 team = threadIdx.x % COLUMNS, lane = threadIdx.x / COLUMNS, slice = lane * SLICE;
    const bool is_inside = blockIdx.x % across * COLUMNS + team < value_dim;
    const u32 column = min(blockIdx.x % across * COLUMNS + team, value_dim - 1);

    const u32 first_row = runs.sequences.start_of(sequence);
    const u32 run_rows = max(runs.sequences.start_of(sequence + 1), first_row) - first_row;
    const Run run = runs.of(sequence, first_row, run_rows);
    out += (first_row * HEADS + head) * value_dim + column;
    for (u32 token = run.tokens + lane; token < run_rows && is_inside; token += LANES) out[token * HEADS * value_dim] = 0;
    if (!run.tokens) return;

    const u32 row_quads = channels / 4, key_head = head / key_stride % key_heads;
    mixed += first_row * row_quads;
    const float* v = reinterpret_cast<const float*>(mixed) + v_offset + head * value_dim + column;
    const u32 slot_quads = HEADS * QUADS * value_dim;
    memory += (head * QUADS + slice) * value_dim + column;
    float4 state[SLICE];
    #pragma unroll
    for (u32 i = 0; i < SLICE; i++) state[i] = run.is_fresh ? float4{} : memory[run.source * slot_quads + i * value_dim];

    for (u32 first = 0; first < run.tokens; first += CHUNK) {
        // Tokens past the end have no k, and no decay.
        const u32 count = min(run.tokens - first, CHUNK);
        for (u32 item = threadIdx.x; item < 2 * CHUNK * QUADS; item += THREADS) {
            const u32 token = item / QUADS % CHUNK, start = (item < CHUNK * QUADS ? k_offset : q_offset) / 4 + key_head * QUADS;
            vectors[item / QUADS][item % QUADS] = token < count ? mixed[(first + token) * row_quads + start + item % QUADS] : float4{};
        }
        if (threadIdx.x < count) {
            const u32 at = (first_row + first + threadIdx.x) * HEADS + head;
            const float step = softplus(a[at] + a_bias[head]);
#if DELTA
            gates[threadIdx.x] = {expf(a_scale[head] * step), __fdividef(1, 1 + __expf(fminf(-b[at], 80)))};
#else
            gates[threadIdx.x] = {expf(a_scale[head] * step), step};
#endif
        } else if (threadIdx.x < CHUNK) {
            gates[threadIdx.x] = {1, 0};
        }
        float values[CHUNK];
        #pragma unroll
        for (u32 t = 0; t < CHUNK; t++) values[t] = t < count ? v[(first + t) * 4 * row_quads] : 0;
        __syncthreads();

        for (u32 item = threadIdx.x; item < 2 * CHUNK * (CHUNK + 1); item += THREADS) {
            const u32 vector = item % (2 * CHUNK), other = item / (2 * CHUNK), partner = other == CHUNK ? vector : other;
            if (other > vector % CHUNK && other < CHUNK) continue;
            float4 products = {};
            #pragma unroll 8
            for (u32 i = 0; i < QUADS; i++) products = products + vectors[vector][i] * vectors[partner][i];
            overlaps[vector][other] = total(products);
        }
        #pragma unroll
        for (u32 t = 0; t < CHUNK; t++) {
            float2 projection = {};
            #pragma unroll
            for (u32 i = 0; i < SLICE; i++) {
                projection = {dot(state[i], vectors[t][slice + i], projection.x), dot(state[i], vectors[CHUNK + t][slice + i], projection.y)};
            }
            partial_projections[t][threadIdx.x] = projection;
        }
        __syncthreads();

        // After each token, S is `kept` times the old one, plus each k so far times its change.
        float kept = 1, changes[CHUNK];
        #pragma unroll
        for (u32 t = 0; t < CHUNK; t++) {
            float on_key = 0, on_query = 0;
            #pragma unroll
            for (u32 other = 0; other < LANES; other++) {
                const float2 part = partial_projections[t][other * COLUMNS + team];
                on_key += part.x;
                on_query += part.y;
            }
            kept *= gates[t].x;
            on_key *= kept;
            on_query *= kept;
            #pragma unroll
            for (u32 earlier = 0; earlier < t; earlier++) {
                changes[earlier] *= gates[t].x;
                on_key += overlaps[t][earlier] * changes[earlier];
                on_query += overlaps[CHUNK + t][earlier] * changes[earlier];
            }
#if DELTA
            const float key_unit = rsqrtf(overlaps[t][CHUNK] + 1e-6f), query_unit = rsqrtf(overlaps[CHUNK + t][CHUNK] + 1e-6f);
            changes[t] = (values[t] - on_key * key_unit) * gates[t].y * key_unit;
            const float output_scale = query_unit * ${KEY_DIM ** -0.5}f;
#else
            changes[t] = values[t] * gates[t].y;
            const float output_scale = 1;
#endif
            if (t < count && lane == t % LANES && is_inside) {
                out[(first + t) * HEADS * value_dim] = (on_query + overlaps[CHUNK + t][t] * changes[t]) * output_scale;
            }
        }
        #pragma unroll
        for (u32 i = 0; i < SLICE; i++) {
            state[i] = state[i] * kept;
            #pragma unroll
            for (u32 t = 0; t < CHUNK; t++) state[i] = scaled_add(vectors[t][slice + i], changes[t], state[i]);
        }
        __syncthreads();
    }

    #pragma unroll
    for (u32 i = 0; i < SLICE; i++) {
        if (is_inside) memory[run.slot * slot_quads + i * value_dim] = state[i];
    }
}
