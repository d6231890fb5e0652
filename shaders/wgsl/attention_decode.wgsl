// Attention for rows that are each the next token of their own sequence: it rotates q, rotates and
// stores k and v if STORES, and attends. Positions come from memory, so one recording serves every
// step.
//
// A workgroup owns HEADS query heads that share a kv head, and one of `splits` stretches of the
// context. It takes THREADS keys at a time. First each thread scores one key. Then the threads
// regroup into teams of one thread per octet; a team sums every TEAMS-th value, with an online
// softmax of its own. The teams are merged at the end. Where values are shorter than keys, a team's
// last threads repeat the last octet, and write nothing.
//
// The new token is taken from shared memory, since no workgroup may wait for another's store.
var<storage, read_write> out: array<vec4<f32>>;

#include "include/entry.wgsl"
#include "include/fault.wgsl"
#include "include/new_token.wgsl"
#include "include/soft_cap.wgsl" "f32"

const HEADS = ${HEADS}u;
const STORES = ${str(STORES).lower()};
const TEAMS = THREADS / OCTETS;

// The heads' queries, and after them the new key and value.
var<workgroup> rotated: array<array<Octet, OCTETS>, HEADS + 2u>;
var<workgroup> scores: array<array<f32, THREADS>, HEADS>;
// Each key's page, so that the load of its value waits for no other.
var<workgroup> key_pages: array<u32, THREADS>;
var<workgroup> team_sums: array<Octet, THREADS>;
var<workgroup> team_stats: array<vec2<f32>, TEAMS>;

// An online softmax: `sum` and `weight` are relative to exp(peak).
struct Running { sum: Octet, peak: f32, weight: f32 }

fn rescaled(running: Running, peak: f32) -> Running {
    let factor = exp(running.peak - peak);
    return Running(running.sum * factor, peak, running.weight * factor);
}

fn with_value(running: Running, score: f32, value: Octet) -> Running {
    let weight = exp(score - running.peak);
    return Running(running.sum + value * weight, running.peak, running.weight + weight);
}

fn dot8(a: Octet, b: Octet) -> f32 {
    return dot(a[0], b[0]) + dot(a[1], b[1]);
}

alias ForEachHead = array<Running, HEADS>;

#if STORES
// The start of each head's softmax, from the new token alone.
fn of_new_token(octet: u32) -> ForEachHead {
    var products: array<f32, HEADS>;
    for (var i = 0u; i < OCTETS; i++) {
        #pragma unroll
        for (var h = 0u; h < HEADS; h++) { products[h] += dot8(rotated[h][i], rotated[HEADS][i]); }
    }
    var running: ForEachHead;
    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { running[h] = Running(rotated[HEADS + 1u][octet], capped(products[h]), 1.0); }
    return running;
}
#endif

fn score_key(slot: Slot, thread: u32) {
    key_pages[thread] = slot.page;
    var products: array<f32, HEADS>;
    for (var i = 0u; i < OCTETS; i++) {
        let key = cached_key(slot, i);
        #pragma unroll
        for (var h = 0u; h < HEADS; h++) { products[h] += dot8(rotated[h][i], key); }
    }
    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { scores[h][thread] = capped(products[h]); }
}

// Adds a team's share of the values of the `count` keys that have just been scored.
fn add_values(running: ptr<function, ForEachHead>, first_key: u32, count: u32, team: u32, octet: u32) {
    var peaks: array<f32, HEADS>;
    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { peaks[h] = (*running)[h].peak; }
    for (var key = team; key < count; key += TEAMS) {
        #pragma unroll
        for (var h = 0u; h < HEADS; h++) { peaks[h] = max(peaks[h], scores[h][key]); }
    }
    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { (*running)[h] = rescaled((*running)[h], peaks[h]); }
    for (var key = team; key < count; key += TEAMS) {
        let value = cached_value(Slot(key_pages[key], (first_key + key) % PAGE, true), min(octet, VALUE_OCTETS - 1u));
        #pragma unroll
        for (var h = 0u; h < HEADS; h++) { (*running)[h] = with_value((*running)[h], scores[h][key], value); }
    }
}

// What a result has after its head, if `result_size` leaves room, is for attention_merge.wgsl.
// The largest weight is 1, so only a head that saw no key has a smaller sum. It gives zeros.
fn store_result(index: u32, octet: u32, result: Running) {
    let first = index * (params.result_size / 4u);
    let sum = result.sum * (1.0 / max(result.weight, 1.0));
    if octet < VALUE_OCTETS {
        out[first + 2u * octet] = sum[0];
        out[first + 2u * octet + 1u] = sum[1];
    }
    if octet == 0u && params.result_size > VALUE_DIM {
        out[first + 2u * VALUE_OCTETS] = vec4(result.peak, result.weight, 0.0, 0.0);
    }
}

// Merges the teams' sums for one head, and writes result `index`.
fn finish(running: Running, index: u32, thread: u32) {
    workgroupBarrier();
    team_sums[thread] = running.sum;
    if thread % OCTETS == 0u {
        team_stats[thread / OCTETS] = vec2(running.peak, running.weight);
    }
    workgroupBarrier();
    if thread < OCTETS {
        var merged = Running(Octet(), LOWEST, 0.0);
        for (var team = 0u; team < TEAMS; team++) {
            merged.peak = max(merged.peak, team_stats[team].x);
        }
        for (var team = 0u; team < TEAMS; team++) {
            let factor = exp(team_stats[team].x - merged.peak);
            merged.sum += team_sums[team * OCTETS + thread] * factor;
            merged.weight += team_stats[team].y * factor;
        }
        store_result(index, thread, merged);
    }
}

fn run(group: u32, thread: u32) {
    let split = group % params.splits;
    let member = group / params.splits * HEADS % params.sharing;
    let family = group / params.splits * HEADS / params.sharing;
    let row = family / params.launch_kv_heads;
    let kv_head = params.first_kv_head + family % params.launch_kv_heads;
    let new_head = row * params.kv_heads + kv_head;
    let first_head = new_head * params.sharing + member;
    let team = thread / OCTETS;
    let octet = thread % OCTETS;

    let found = position_of(row);
    let position = u32(max(found, 0));
    let oldest = position - min(position, params.window - 1u);
    let cached = position + u32(!STORES);
    let span = ceil_div(cached - oldest, params.splits * THREADS) * THREADS;
    let begin = oldest + split * span;
    let end = min(begin + span, cached);
    if found < 0 || (split > 0u && begin >= end) {
        for (var i = thread; i < HEADS * OCTETS; i += THREADS) {
            store_result((first_head + i / OCTETS) * params.splits + split, octet, Running(Octet(), LOWEST, 0.0));
        }
        return;
    }

    for (var head = team; head <= HEADS; head += TEAMS) {
        if head < HEADS {
            rotated[head][octet] = q_octet(first_head + head, octet, angles_of(row)) * (q_factor(first_head + head) * params.scale);
#if STORES
        } else if split == 0u {
            let token = new_token(new_head, octet, angles_of(row));
            rotated[HEADS][octet] = from_cache(token.key, unpack2x16float(token.steps).x);
            rotated[HEADS + 1u][octet] = from_cache(token.value, unpack2x16float(token.steps).y);
            if member == 0u {
                store_token(slot_of(row, position, kv_head), octet, token);
            }
#endif
        }
    }
    workgroupBarrier();

    var running: ForEachHead;
    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { running[h].peak = LOWEST; }
#if STORES
    if split == 0u && team == 0u { running = of_new_token(octet); }
#endif

    for (var first_key = begin; first_key < end; first_key += THREADS) {
        let count = min(THREADS, end - first_key);
        if thread < count { score_key(slot_of(row, first_key + thread, kv_head), thread); }
        workgroupBarrier();
        add_values(&running, first_key, count, team, octet);
        workgroupBarrier();
    }

    #pragma unroll
    for (var h = 0u; h < HEADS; h++) { finish(running[h], (first_head + h) * params.splits + split, thread); }
}
