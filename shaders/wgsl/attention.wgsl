// Attention for many queries, with an online softmax, so that scores never reach global memory.
// Keys and values come from the buffers k and v, or from a CACHE that several sequences share.
//
// A query is one head of one token. A workgroup owns QUERIES of them that have the same sequence
// and kv head, token after token, and one of `splits` stretches of their keys. It walks that KEYS
// at a time through shared memory, loading the values while it scores and the next keys while it
// sums. LANES threads share a query: each keeps a slice of it, and of its result, in registers.
// Adjacent threads have the same slice of adjacent queries, so they all load the same word of a
// key, which shared memory serves at once.
const HEAD_DIM = ${HEAD_DIM}u;
const VALUE_DIM = ${VALUE_DIM}u;
const KEYS = ${KEYS}u;
const LANES = ${LANES}u;
const QUERIES = THREADS / LANES;
const OCTETS = (HEAD_DIM + 7u) / 8u;
const VALUE_OCTETS = (VALUE_DIM + 7u) / 8u;
// The octets of a thread's slice, and its quads.
const SLICE = (OCTETS + LANES - 1u) / LANES;
const QUADS = 2u * SLICE;
// The octets of a tile of keys or values, and those that one thread carries to it.
const ITEMS = KEYS * SLICE * LANES;
const CARRIED = (ITEMS + THREADS - 1u) / THREADS;
// A shorter stretch is not worth its merging.
const LEAST_SPAN = 128u;

// The scores of a tile's keys are PACKS vectors.
#set WIDTH = min(KEYS, 4)
const WIDTH = ${WIDTH}u;
const PACKS = KEYS / WIDTH;
alias Scores = vec${WIDTH}<f32>;
alias Words = vec${WIDTH}<u32>;
alias Flags = vec${WIDTH}<bool>;
alias Octet = mat2x4<f32>;
alias Slice = array<vec4<f32>, QUADS>;

#include "include/entry.wgsl"
#include "include/soft_cap.wgsl" "Scores"
#include "include/attention_queries.wgsl"
#include "include/attention_staging.wgsl" "key", "k", HEAD_DIM, BY_OCTET=bool(CACHE)
#include "include/attention_staging.wgsl" "value", "v", VALUE_DIM, BY_OCTET=LATENT
#include "include/head_quads.wgsl" "q", HEAD_DIM
#include "include/quads.wgsl" "out", VALUE_DIM % 4 == 0, WRITTEN=True

// An online softmax: `sums` and `weight` are relative to exp(peak).
struct Running { sums: Slice, peak: f32, weight: f32 }

// A slice of a query times the same slice of each key of the tile.
fn slice_products(slice: Slice, lane: u32) -> array<Scores, PACKS> {
    var products: array<Scores, PACKS>;
    #pragma unroll
    for (var key = 0u; key < KEYS; key++) {
        var sum = slice[0] * staged_key(key, lane, 0u);
        #pragma unroll
        for (var i = 1u; i < QUADS; i++) { sum += slice[i] * staged_key(key, lane, i); }
        products[key / WIDTH][key % WIDTH] = total(sum);
    }
    return products;
}

// The lanes of a query add up their products. A barrier lies between the two calls.
#if LANES > 1
var<workgroup> lane_products: array<array<Scores, THREADS>, PACKS>;

fn share_products(products: array<Scores, PACKS>, thread: u32) {
    #pragma unroll
    for (var pack = 0u; pack < PACKS; pack++) { lane_products[pack][thread] = products[pack]; }
}

fn whole_products(own: Scores, pack: u32, query: u32) -> Scores {
    var sum = lane_products[pack][query];
    #pragma unroll
    for (var lane = 1u; lane < LANES; lane++) { sum += lane_products[pack][lane * QUERIES + query]; }
    return sum;
}
#else
fn share_products(products: array<Scores, PACKS>, thread: u32) {}
fn whole_products(own: Scores, pack: u32, query: u32) -> Scores { return own; }
#endif

fn add_values(running: ptr<function, Running>, scored: array<Masked, PACKS>, lane: u32) {
    var peaks = Scores((*running).peak);
    #pragma unroll
    for (var pack = 0u; pack < PACKS; pack++) { peaks = max(peaks, scored[pack].scores); }
    let peak = max(max(peaks[0], peaks[1]), max(peaks[WIDTH - 2u], peaks[WIDTH - 1u]));
    let rescale = exp((*running).peak - peak);
    (*running).peak = peak;
    (*running).weight *= rescale;

    var weights: array<Scores, PACKS>;
    #pragma unroll
    for (var pack = 0u; pack < PACKS; pack++) {
        weights[pack] = select(Scores(), exp(scored[pack].scores - peak), scored[pack].visible);
        (*running).weight += dot(weights[pack], Scores(1.0));
    }
    #pragma unroll
    for (var i = 0u; i < QUADS; i++) {
        var sum = (*running).sums[i] * rescale;
        #pragma unroll
        for (var key = 0u; key < KEYS; key++) { sum += weights[key / WIDTH][key % WIDTH] * staged_value(key, lane, i); }
        (*running).sums[i] = sum;
    }
}

// What a result has after its head, if `result_size` leaves room, is for attention_merge.wgsl.
fn store_result(running: Running, index: u32, lane: u32, has_keys: bool) {
    let is_partial = params.result_size > VALUE_DIM;
    let result = index * params.result_size;
    // The largest weight is 1, so only a query that saw no key has a smaller sum. It gives zeros.
    let factor = 1.0 / max(running.weight, 1.0);
    if is_partial && lane == 0u {
        store_out(result + VALUE_DIM, 2u, vec4(running.peak, running.weight, 0.0, 0.0));
    }
    #pragma unroll
    for (var i = 0u; i < QUADS; i++) {
        let column = 4u * (lane * QUADS + i);
        if column < VALUE_DIM && (has_keys || !is_partial) {
            store_out(result + column, VALUE_DIM - column, running.sums[i] * factor);
        }
    }
}

fn run(group: u32, thread: u32) {
    // Late queries see the most keys, so their workgroups start first.
    let split = group % params.splits;
    let kv_head = params.first_kv_head + group / params.splits % params.launch_kv_heads;
    let tile = query_tile(params.tiles - 1u - group / params.splits / params.launch_kv_heads);
    if tile.first >= tile.rows * params.sharing {
        return;
    }
    let count = min(tile.rows * params.sharing - tile.first, QUERIES);
    let mine = thread % QUERIES;
    let lane = select(0u, thread / QUERIES, LANES > 1u);
    let stretch = stretch_of(tile, count, kv_head, split);

    let query = query_at(tile, kv_head, mine);
    var slice: Slice;
    #pragma unroll
    for (var i = 0u; i < QUADS; i++) { slice[i] = q_quad(query.head, 4u * (lane * QUADS + i)) * params.scale; }
    var running = Running(Slice(), LOWEST, 0.0);

    stage_keys(load_keys(stretch, stretch.begin, thread), thread);
    for (var first_key = stretch.begin; first_key < stretch.end; first_key += KEYS) {
        workgroupBarrier();
        let values = load_values(stretch, first_key, thread);
        var products: array<Scores, PACKS>;
        if mine < count { products = slice_products(slice, lane); }
        share_products(products, thread);
        stage_values(values, thread);
        workgroupBarrier();

        let next_keys = load_keys(stretch, first_key + KEYS, thread);
        if mine < count {
            var scored: array<Masked, PACKS>;
            #pragma unroll
            for (var pack = 0u; pack < PACKS; pack++) {
                scored[pack] = masked(whole_products(products[pack], pack, mine), query, first_key + pack * WIDTH);
            }
            add_values(&running, scored, lane);
        }
        stage_keys(next_keys, thread);
    }

    if mine < count {
        store_result(running, query.head * params.splits + split, lane, stretch.begin < stretch.end);
    }
}
