// Sorts the tokens' choices by expert, into tiles of at most `tile_tokens`. One workgroup does it
// all: it counts each expert's choices, lays the experts out, and then deals the choices out.
//
// `plan` begins with three words for each of `tiles`: its expert, where in `plan` its slots are,
// and how many it has. Spare tiles have none. An id that is out of range gets no tile.

var<storage, read> ids: array<u32>;
var<storage, read_write> plan: array<u32>;

#include "include/entry.wgsl"

// Each expert's count, and later the place of its next slot.
var<workgroup> places: array<atomic<u32>, ${MOST_EXPERTS}>;
// The tiles and slots of each thread's run of experts.
var<workgroup> totals: array<vec2<u32>, THREADS>;

fn run(group: u32, thread: u32) {
    let each = ceil_div(params.experts, THREADS);
    let mine = min((thread + vec2(0u, 1u)) * each, vec2(params.experts));
    for (var expert = mine.x; expert < mine.y; expert++) { atomicStore(&places[expert], 0u); }
    workgroupBarrier();
    for (var slot = thread; slot < params.slots; slot += THREADS) {
        if ids[slot] < params.experts { atomicAdd(&places[ids[slot]], 1u); }
    }
    workgroupBarrier();
    var sizes = vec2(0u);
    for (var expert = mine.x; expert < mine.y; expert++) {
        let count = atomicLoad(&places[expert]);
        sizes += vec2(ceil_div(count, params.tile_tokens), count);
    }
    totals[thread] = sizes;
    workgroupBarrier();

    var next = vec2(0u, 3u * params.tiles);
    var used = 0u;
    for (var other = 0u; other < THREADS; other++) {
        next += select(vec2(0u), totals[other], other < thread);
        used += totals[other].x;
    }
    for (var expert = mine.x; expert < mine.y; expert++) {
        let end = next.y + atomicExchange(&places[expert], next.y);
        for (; next.y < end; next = vec2(next.x + 1u, min(end, next.y + params.tile_tokens))) {
            describe(next.x, expert, next.y, min(params.tile_tokens, end - next.y));
        }
    }
    for (var tile = used + thread; tile < params.tiles; tile += THREADS) { describe(tile, 0u, 0u, 0u); }
    workgroupBarrier();
    for (var slot = thread; slot < params.slots; slot += THREADS) {
        if ids[slot] < params.experts { plan[atomicAdd(&places[ids[slot]], 1u)] = slot; }
    }
}

fn describe(tile: u32, expert: u32, first: u32, count: u32) {
    plan[3u * tile] = expert;
    plan[3u * tile + 1u] = first;
    plan[3u * tile + 2u] = count;
}
