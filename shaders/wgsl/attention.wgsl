// Attention for many queries, with an online softmax, so that scores never reach global memory.
// Keys and values come from the buffers k and v, or from a CACHE that several sequences share.
//
// A query is one head of one token. A workgroup owns QUERIES of them that have the same sequence
// and kv head, token after token, and one of `splits` stretches of their keys. It walks that KEYS
// at a time through shared memory, loading the values while it scores and the next keys while it
// sums. LANES threads share a query: each keeps a slice of it, and of its result, in registers.
// Adjacent threads have the same slice of adjacent queries, so they all load the same word of a
// key, which shared memory serves at once.
#set SLICE = -(-HEAD_DIM // (8 * LANES))
#set ITEMS = KEYS * SLICE * LANES
#set WIDTH = min(KEYS, 4)
#set SCORES = "vec%d<f32>" % WIDTH
#set EACH_QUAD, EACH_PACK = range(2 * SLICE), range(KEYS // WIDTH)

#include "include/entry.wgsl"
#set READ = ["q"] if CACHE else ["q", "k", "v"]
#for name in READ
#include "include/quads.wgsl" name, HEAD_DIM % 4 == 0
#endfor
#include "include/quads.wgsl" "out", HEAD_DIM % 4 == 0, WRITTEN=True
#include "include/soft_cap.wgsl" SCORES

alias Octet = mat2x4<f32>;
alias Scores = ${SCORES};
const HEAD_DIM = ${HEAD_DIM}u;
const OCTETS = (HEAD_DIM + 7u) / 8u;
const KEYS = ${KEYS}u;
const SLICE = ${SLICE}u;
const QUERIES = THREADS / ${LANES}u;
const ITEMS = ${ITEMS}u;
// A shorter stretch is not worth its merging.
const LEAST_SPAN = 128u;

// The low quads of the octets, then the high ones, in the order in which they lie in memory.
var<workgroup> key_tile: array<vec4<f32>, 2u * ITEMS>;
var<workgroup> value_tile: array<vec4<f32>, 2u * ITEMS>;
#set STEPS = dict(key=(1, KEYS) if CACHE else (SLICE * LANES, 1), value=(SLICE * LANES, 1))
#set staged = lambda name, key, quad: "%s_tile[%s_slice + %du]" % (name, name, quad % 2 * ITEMS + key * STEPS[name][0] + quad // 2 * STEPS[name][1])
#if LANES > 1
var<workgroup> partial_scores: array<array<Scores, THREADS>, ${len(EACH_PACK)}>;
#endif

#for name in READ
fn ${name}_quad(head: u32, column: u32) -> vec4<f32> {
    if ${"column < HEAD_DIM" if HEAD_DIM % (8 * LANES) else "true"} {
        return load_${name}(head * HEAD_DIM + column, HEAD_DIM - column);
    }
    return vec4(0.0);
}
#endfor

#if CACHE
#include "include/fault.wgsl"
#include "include/sequences.wgsl"
#include "include/cache.wgsl" STORES=False

// Past the last key that a token sees.
fn horizon(tile: Tile, token: u32) -> u32 {
    var position = -1;
    if tile.sequence < params.sequences { position = position_of(tile.first_row + token); }
    return u32(position + 1);
}
#else
struct Tile { sequence: u32, first_row: u32, rows: u32, first: u32 }

fn tile_at(number: u32, per_row: u32, size: u32) -> Tile {
    let each = ceil_div(params.queries * per_row, size);
    return Tile(number / each, number / each * params.queries, params.queries, number % each * size);
}

fn horizon(tile: Tile, token: u32) -> u32 {
    return params.keys - min(params.causal * (params.queries - 1u - token), params.keys);
}
#endif

// The keys that a token sees, from the first up to the second.
fn seen_by(tile: Tile, token: u32) -> vec2<u32> {
    let end = horizon(tile, token);
    return vec2(end - min(end, params.window), end);
}

// Keys outside `range` become zeros: what a recycled page holds there must not reach a sum.
#for name in STEPS
fn ${name}_item(sequence: u32, kv_head: u32, first_key: u32, range: vec2<u32>, item: u32) -> Octet {
    let key = first_key + item / ${STEPS[name][0]}u % KEYS;
    let octet = item / ${STEPS[name][1]}u % ${SLICE * LANES}u;
    if item >= ITEMS || octet >= OCTETS || key < range.x || key >= range.y {
        return Octet();
    }
#if CACHE
    return cached_${name}(slot_of(sequence, key, kv_head), octet);
#else
    let head = (sequence * params.keys + key) * params.kv_heads + kv_head;
    return Octet(${name[0]}_quad(head, 8u * octet), ${name[0]}_quad(head, 8u * octet + 4u));
#endif
}

fn stage_${name}(item: u32, octet: Octet) {
    if item < ITEMS {
        ${name}_tile[item] = octet[0];
        ${name}_tile[ITEMS + item] = octet[1];
    }
}
#endfor

#if MASK
// As bits, since a compiler may assume that no float is minus infinity.
var<storage, read> mask: array<u32>;
var<storage, read> mask_starts: array<u32>;
#endif

// A query: which head of q it is, the keys that it sees, and its row of the mask.
struct Query { head: u32, seen: vec2<u32>, mask_row: u32 }

fn query_at(tile: Tile, kv_head: u32, number: u32) -> Query {
    let item = min(tile.first + number, tile.rows * params.sharing - 1u);
    let token = item / params.sharing;
    let head = kv_head * params.sharing + item % params.sharing;
    var mask_row = 0u;
#if MASK
    mask_row = mask_starts[tile.sequence] + head * params.mask_head_step + token * params.mask_query_step;
#endif
    return Query((tile.first_row + token) * params.kv_heads * params.sharing + head, seen_by(tile, token), mask_row);
}

// A hidden key has the lowest score, and `visible` is false for it.
struct Masked { scores: Scores, visible: vec${WIDTH}<bool> }

fn masked(products: Scores, query: Query, first_key: u32) -> Masked {
    let keys = first_key + vec${WIDTH}(${", ".join("%du" % i for i in range(WIDTH))});
    var visible = keys - query.seen.x < vec${WIDTH}(query.seen.y - query.seen.x);
    var scores = capped(products);
#if MASK
    let at = query.mask_row + min(keys, vec${WIDTH}(params.keys - 1u)) * params.mask_key_step;
    let entries = vec${WIDTH}(${", ".join("mask[at[%d]]" % i for i in range(WIDTH))});
    visible &= entries != vec${WIDTH}(${"0xff800000u ^ unknown_zero" if MASK == "f32" else "0u"});
#if MASK == "f32"
    scores += bitcast<Scores>(select(vec${WIDTH}(0u), entries, visible));
#endif
#endif
    return Masked(select(Scores(LOWEST), scores, visible), visible);
}

fn run(group: u32, thread: u32) {
    // Late queries see the most keys, so their workgroups start first.
    let split = group % params.splits;
    let kv_head = params.first_kv_head + group / params.splits % params.launch_kv_heads;
    let number = params.tiles - 1u - group / params.splits / params.launch_kv_heads;
#if CACHE
    check_start(number);
#endif
    let tile = tile_at(number, params.sharing, QUERIES);
    if tile.first >= tile.rows * params.sharing {
        return;
    }
    let count = min(tile.rows * params.sharing - tile.first, QUERIES);
    let mine = thread % QUERIES;
    let lane = ${"thread / QUERIES" if LANES > 1 else "0u"};
    let key_slice = lane * SLICE * ${STEPS["key"][1]}u;
    let value_slice = lane * SLICE;

    var wanted = vec2(0xffffffffu, 0u);
    for (var token = tile.first / params.sharing; token * params.sharing < tile.first + count; token++) {
        let seen = seen_by(tile, token);
        wanted = vec2(select(wanted.x, min(wanted.x, seen.x), seen.y > 0u), max(wanted.y, seen.y));
    }
    let oldest = min(wanted.x, wanted.y) / KEYS * KEYS;
    let span = max(ceil_div(wanted.y - oldest, params.splits * KEYS) * KEYS, LEAST_SPAN);
    let begin = oldest + split * span;
    let range = vec2(wanted.x, min(begin + span, wanted.y));

    let query = query_at(tile, kv_head, mine);
    var peak = LOWEST;
    var weight = 0.0;
#for i in EACH_QUAD
    let q${i} = q_quad(query.head, 8u * lane * SLICE + ${4 * i}u) * params.scale;
    var sum${i} = vec4(0.0);
#endfor

#set CARRIED = range(0, ITEMS, THREADS)
#for first in CARRIED
    stage_key(${first}u + thread, key_item(tile.sequence, kv_head, begin, range, ${first}u + thread));
#endfor
    for (var first_key = begin; first_key < range.y; first_key += KEYS) {
        workgroupBarrier();
#for first in CARRIED
        let value${first} = value_item(tile.sequence, kv_head, first_key, range, ${first}u + thread);
#endfor
#for pack in EACH_PACK
        var products${pack} = Scores();
#endfor
        if mine < count {
#for key in range(KEYS)
            products${key // WIDTH}[${key % WIDTH}] = total(${" + ".join("q%d * %s" % (i, staged("key", key, i)) for i in EACH_QUAD)});
#endfor
        }
#if LANES > 1
#for pack in EACH_PACK
        partial_scores[${pack}][thread] = products${pack};
#endfor
#endif
#for first in CARRIED
        stage_value(${first}u + thread, value${first});
#endfor
        workgroupBarrier();

#for first in CARRIED
        let next_key${first} = key_item(tile.sequence, kv_head, first_key + KEYS, range, ${first}u + thread);
#endfor
        if mine < count {
            var peaks = Scores(peak);
#for pack in EACH_PACK
#if LANES > 1
            products${pack} = ${" + ".join("partial_scores[%d][%du * QUERIES + mine]" % (pack, lane) for lane in range(LANES))};
#endif
            let scored${pack} = masked(products${pack}, query, first_key + ${pack * WIDTH}u);
            peaks = max(peaks, scored${pack}.scores);
#endfor
            let highest = max(max(peaks[0], peaks[1]), max(peaks[${WIDTH - 2}], peaks[${WIDTH - 1}]));
            let rescale = exp(peak - highest);
            peak = highest;
            weight *= rescale;
#for pack in EACH_PACK
            let weights${pack} = select(Scores(), exp(scored${pack}.scores - peak), scored${pack}.visible);
            weight += dot(weights${pack}, Scores(1.0));
#endfor
#for i in EACH_QUAD
            sum${i} = sum${i} * rescale + ${" + ".join("weights%d[%d] * %s" % (key // WIDTH, key % WIDTH, staged("value", key, i)) for key in range(KEYS))};
#endfor
        }
#for first in CARRIED
        stage_key(${first}u + thread, next_key${first});
#endfor
    }

    // The largest weight is 1, so only a query that saw no key has a smaller sum. It gives zeros.
    if mine < count {
        let is_partial = params.result_size > HEAD_DIM;
        let result = (query.head * params.splits + split) * params.result_size;
        let factor = 1.0 / max(weight, 1.0);
        if is_partial && lane == 0u {
            store_out(result + HEAD_DIM, 2u, vec4(peak, weight, 0.0, 0.0));
        }
#for i in EACH_QUAD
        let column${i} = 8u * lane * SLICE + ${4 * i}u;
        if column${i} < HEAD_DIM && (begin < range.y || !is_partial) {
            store_out(result + column${i}, HEAD_DIM - column${i}, sum${i} * factor);
        }
#endfor
    }
}
