// The second half of `sample`: a workgroup draws a row's token, and ranks its logprobs.
//
// Nothing is sorted. Each filter keeps the tokens that rank before some bound, and `survey` tallies
// those. It opens only the cells whose peaks reach the bound, which near the top are few. Sums run
// in a fixed order, so a draw repeats exactly.

#include "include/entry.wgsl"
#include "include/sample.wgsl"

var<storage, read> scores: array<vec4<f32>>;
var<storage, read> peaks: array<f32>;
var<storage, read_write> picks: array<u32>;
var<storage, read_write> ranked: array<u32>;
var<storage, read_write> logprobs: array<f32>;

const NONE = 0xffffffffu;
const RANKED = ${1 + MOST_LOGPROBS}u;
const NOISE_SPAN = ${NOISE_SPAN};
const ALLOWED = -0.999 * LARGEST;

struct Rank { score: f32, token: u32 }

fn is_before(a: Rank, b: Rank) -> bool {
    return a.score > b.score || (a.score == b.score && a.token < b.token);
}

fn first_of(a: Rank, b: Rank) -> Rank {
    let b_wins = is_before(b, a);
    return Rank(select(a.score, b.score, b_wins), select(a.token, b.token, b_wins));
}

// Of the tokens before a bound: how many, their weight, their lowest score, and the one that is
// best with its noise. `next` is the highest score of the others.
struct Tally { count: u32, mass: f32, lowest: f32, next: f32, best: Rank }
const NOBODY = Rank(LOWEST, NONE);

fn tally_of(mass: f32, best: Rank) -> Tally {
    return Tally(0u, mass, POISON, LOWEST, best);
}

fn merged(a: Tally, b: Tally) -> Tally {
    return Tally(a.count + b.count, a.mass + b.mass, min(a.lowest, b.lowest), max(a.next, b.next), first_of(a.best, b.best));
}

var<workgroup> tallies: array<Tally, THREADS>;
var<workgroup> whole: Tally;

// In two levels of 16. `side` is 16, which as a constant gets every use unrolled, for a shader that
// takes twenty times as long to compile.
fn across_workgroup(mine: Tally, thread: u32) -> Tally {
    var sum = mine;
    tallies[thread] = sum;
    workgroupBarrier();
    if thread < 16u {
        for (var i = 1u; i < params.side; i++) { sum = merged(sum, tallies[thread + 16u * i]); }
        tallies[thread] = sum;
    }
    workgroupBarrier();
    if thread == 0u {
        for (var i = 1u; i < params.side; i++) { sum = merged(sum, tallies[i]); }
        whole = sum;
    }
    return workgroupUniformLoad(&whole);
}

fn mixed(value: vec4<u32>) -> vec4<u32> {
    var x = (value ^ (value >> vec4(16u))) * 0x85ebca6bu;
    x = (x ^ (x >> vec4(13u))) * 0xc2b2ae35u;
    return x ^ (x >> vec4(16u));
}

// A row, and what its draws need. Tokens below `likely` count in a tally, but are not drawn.
struct Draw { row: u32, peak: f32, coldness: f32, likely: f32, key: vec2<u32> }

// Gumbel noise. An unlikely token wins where `u` is tiny, and there log(1 - u) needs its series.
fn noise(tokens: vec4<u32>, key: vec2<u32>) -> vec4<f32> {
    let bits = mixed(mixed(tokens + key.x) ^ vec4(key.y));
    let u = min((vec4<f32>(bits) + 0.5) * 0x1p-32f, vec4(1.0 - 0x1p-24f));
    let series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25)));
    return -log(select(-log(1.0 - u), series, u < vec4(0.03125)));
}

fn survey(draw: Draw, bound: Rank, thread: u32) -> Tally {
    let cells = params.tiles * CELLS;
    var mine = tally_of(0.0, NOBODY);
    for (var cell = thread; cell < cells; cell += THREADS) {
        let peak = peaks[draw.row * cells + cell];
        if peak < bound.score {
            mine.next = max(mine.next, peak);
            continue;
        }
        for (var step = 0u; step < CELL_QUADS; step++) {
            let at = (cell / CELLS * CELL_QUADS + step) * CELLS + cell % CELLS;
            let quad = scores[draw.row * cells * CELL_QUADS + at];
            let tokens = 4u * at + vec4(0u, 1u, 2u, 3u);
            let inside = select(quad > vec4(bound.score), tokens < vec4(bound.token), quad == vec4(bound.score));
            let low = select(vec4(POISON), quad, inside);
            let high = select(quad, vec4(LOWEST), inside);
            mine.lowest = min(mine.lowest, min(min(low.x, low.y), min(low.z, low.w)));
            mine.next = max(mine.next, max(max(high.x, high.y), max(high.z, high.w)));
            let scaled = (max(quad, vec4(bound.score)) - draw.peak) * draw.coldness;
            mine.count += u32(total(select(vec4(0.0), vec4(1.0), inside)));
            mine.mass += total(select(vec4(0.0), exp(scaled), inside));

            let drawn = select(vec4(false), quad >= vec4(draw.likely), inside);
            if any(drawn) {
                // Greedy decoding has no noise, so the lowest id wins a tie.
                let noisy = select(vec4(0.0), scaled + noise(tokens, draw.key), draw.coldness > 0.0);
                let entries = select(vec4(LOWEST), noisy, drawn);
#for lane in "xyzw"
                mine.best = first_of(mine.best, Rank(entries.${lane}, tokens.${lane}));
#endfor
            }
        }
    }
    return across_workgroup(mine, thread);
}

// The bound that k tokens rank before: bisect the scores, and then the ids of those that tie.
fn top_k_bound(draw: Draw, k: u32, floor: f32, thread: u32) -> Rank {
    let counting = Draw(draw.row, draw.peak, 0.0, POISON, draw.key);
    var low = floor;
    var high = draw.peak;
    var ids = vec2(0u, params.columns);
    var bound = Rank(floor, NONE);
    for (var step = 0u; step < 320u; step++) {
        let middle = 0.5 * low + 0.5 * high;
        let ties = low == high;
        bound = Rank(select(high, middle, middle > low), select(NONE, (ids.x + ids.y + 1u) / 2u, ties));
        let found = survey(counting, bound, thread);
        if found.count == k || ids.x + 1u >= ids.y {
            break;
        }
        if ties {
            ids = select(vec2(ids.x, bound.token), vec2(bound.token, ids.y), found.count < k);
        } else if found.count < k {
            high = found.next;
        } else {
            low = found.lowest;
        }
        if high < low {  // Fewer than k reach the floor.
            break;
        }
    }
    return bound;
}

fn drawn_token(row: u32, peak: f32, thread: u32) -> u32 {
    let wish = settings[row];
    let is_greedy = wish.temperature == 0.0;
    let inner = mixed(vec4(wish.key_low, wish.key_high, 0u, 0u) + wish.position);
    let key = mixed(vec4(inner.x ^ wish.key_high, inner.y + wish.key_low, 0u, 0u)).xy;
    let likely = peak + wish.temperature * min(log(max(wish.min_p, 1e-30)), 0.0);
    let draw = Draw(row, peak, select(1.0 / max(wish.temperature, 1e-30), 0.0, is_greedy), likely, key);

    var bound = Rank(max(peak - NOISE_SPAN * wish.temperature, ALLOWED), NONE);
    if wish.top_k > 0u && !is_greedy {
        bound = top_k_bound(draw, wish.top_k, bound.score, thread);
    }
    // The best token is in the nucleus if those before it weigh less than that. If not, neither
    // is any after it, and the best of those before it is next to be tried.
    var token = NONE;
    var nucleus = 0.0;
    loop {
        let found = survey(draw, bound, thread);
        if found.count == 0u || found.mass < nucleus {
            break;
        }
        nucleus = select(nucleus, wish.top_p * found.mass, token == NONE);
        token = found.best.token;
        if wish.top_p >= 1.0 || is_greedy {
            break;
        }
        bound = Rank(scores[(row * params.tiles * TILE + token) / 4u][token % 4u], token);
    }
    return token;
}

// The best logit that ranks after `last`, of every `stride`-th from `first`.
fn best_after(last: Rank, row: u32, first: u32, stride: u32) -> Rank {
    var best = NOBODY;
    for (var token = first; token < params.columns; token += stride) {
        let entry = Rank(clamped(logits[row * params.columns + token]), token);
        if is_before(last, entry) { best = first_of(best, entry); }
    }
    return best;
}

// A tournament: each thread fields the best of its logits, and all search for a winner's successor.
fn rank_logprobs(row: u32, token: u32, count: u32, thread: u32) {
    var champion = best_after(Rank(POISON, 0u), row, thread, THREADS);
    var winner = across_workgroup(tally_of(0.0, champion), thread).best;
    let peak = winner.score;
    var mass = 0.0;
    for (var i = thread; i < params.columns; i += THREADS) {
        mass += exp(clamped(logits[row * params.columns + i]) - peak);
    }
    let log_mass = log(across_workgroup(tally_of(mass, NOBODY), thread).mass);
    if thread == 0u {
        ranked[row * RANKED] = token;
        logprobs[row * RANKED] = (clamped(logits[row * params.columns + token]) - peak) - log_mass;
    }
    for (var place = 1u; place <= count; place++) {
        let owner = winner.token % THREADS;
        let mine = best_after(winner, row, owner + thread * THREADS, THREADS * THREADS);
        let successor = across_workgroup(tally_of(0.0, mine), thread).best;
        if thread == owner {
            ranked[row * RANKED + place] = winner.token;
            logprobs[row * RANKED + place] = (winner.score - peak) - log_mass;
            champion = successor;
        }
        winner = across_workgroup(tally_of(0.0, champion), thread).best;
    }
}

fn run(row: u32, thread: u32) {
    let wish = settings[row];
    let cells = params.tiles * CELLS;
    var highest = NOBODY;
    for (var cell = thread; cell < cells; cell += THREADS) {
        highest.score = max(highest.score, peaks[row * cells + cell]);
    }
    if thread < RANKED {
        ranked[row * RANKED + thread] = 0u;
        logprobs[row * RANKED + thread] = 0.0;
    }
    storageBarrier();
    let peak = across_workgroup(tally_of(0.0, highest), thread).best.score;

    var token = 0u;
    var status = ${DRAWN}u;
    if peak > LARGEST {
        status = ${NOT_FINITE}u;
    } else if wish.used != 0u && wish.forced < 0 && peak < ALLOWED {
        status = ${NOTHING_ALLOWED}u;
    } else if wish.used != 0u {
        token = u32(wish.forced);
        if wish.forced < 0 {
            token = drawn_token(row, peak, thread);
        }
        if wish.logprobs >= 0 {
            rank_logprobs(row, token, min(u32(wish.logprobs), params.columns), thread);
        }
    }
    if thread == 0u {
        picks[row] = token;
        picks[params.groups + row] = status;
    }
}
