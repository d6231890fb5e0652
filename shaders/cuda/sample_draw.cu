// The second half of `sample`: a block draws a row's token, and ranks its logprobs.
//
// Nothing is sorted. Each filter keeps the tokens that rank before some bound, and `survey` tallies
// those. It opens only the cells whose peaks reach the bound, which near the top are few. Sums run
// in a fixed order, so a draw repeats exactly.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/sample.cu"

constexpr u32 NONE = 0xffffffff;
constexpr u32 RANKED = ${1 + MOST_LOGPROBS};
constexpr float NOISE_SPAN = ${NOISE_SPAN};
constexpr float ALLOWED = -0.999f * LARGEST;

struct Rank { float score = LOWEST; u32 token = NONE; };

__device__ bool is_before(Rank a, Rank b) { return a.score > b.score || (a.score == b.score && a.token < b.token); }
__device__ Rank first_of(Rank a, Rank b) { return is_before(b, a) ? b : a; }

// Of the tokens before a bound: the one that is best with its noise, their weight, how many, and
// their lowest score. `next` is the highest score of the others.
struct Tally { Rank best; float mass = 0; u32 count = 0; float lowest = POISON, next = LOWEST; };

struct Neighbour {
    u32 distance;

    template <class T>
    __device__ T operator()(T value) const { return __shfl_xor_sync(WHOLE_WARP, value, distance); }
};

__device__ Tally across_warp(Tally a) {
    #pragma unroll
    for (u32 distance = WARP / 2; distance; distance /= 2) {
        const Neighbour other{distance};
        a = {first_of(a.best, {other(a.best.score), other(a.best.token)}), a.mass + other(a.mass),
             a.count + other(a.count), fminf(a.lowest, other(a.lowest)), fmaxf(a.next, other(a.next))};
    }
    return a;
}

__device__ Tally across_block(Tally mine) {
    __shared__ __align__(8) char bytes[THREADS / WARP * sizeof(Tally)];
    Tally* from_warps = reinterpret_cast<Tally*>(bytes);
    const u32 lane = threadIdx.x % WARP;
    mine = across_warp(mine);
    if (lane == 0) from_warps[threadIdx.x / WARP] = mine;
    __syncthreads();
    mine = lane < THREADS / WARP ? from_warps[lane] : Tally();
    __syncthreads();
    return across_warp(mine);
}

__device__ u32 mixed(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// Gumbel noise. An unlikely token wins where `u` is tiny, and there log(1 - u) needs its series.
__device__ float noise(u32 token, uint2 key) {
    const float u = fminf((mixed(mixed(token + key.x) ^ key.y) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    const float series = u * (1 + u * (0.5f + u * (1.0f / 3 + u * 0.25f)));
    return -__logf(u < 0.03125f ? series : -__logf(1 - u));
}

// A row, and what its draws need. Tokens below `likely` count in a tally, but are not drawn.
struct Draw { const float4* scores; const float* peaks; u32 cells; float peak, coldness, likely; uint2 key; };

__device__ Tally survey(const Draw& draw, Rank bound) {
    Tally mine;
    for (u32 cell = threadIdx.x; cell < draw.cells; cell += THREADS) {
        if (draw.peaks[cell] < bound.score) {
            mine.next = fmaxf(mine.next, draw.peaks[cell]);
            continue;
        }
        #pragma unroll 2
        for (u32 step = 0; step < CELL_QUADS; step++) {
            const u32 at = (cell / CELLS * CELL_QUADS + step) * CELLS + cell % CELLS;
            const float4 quad = draw.scores[at];
            #pragma unroll
            for (u32 lane = 0; lane < 4; lane++) {
                const Rank entry = {element(quad, lane), 4 * at + lane};
                if (!is_before(entry, bound)) {
                    mine.next = fmaxf(mine.next, entry.score);
                    continue;
                }
                const float scaled = (entry.score - draw.peak) * draw.coldness;
                mine.count += 1;
                mine.mass += __expf(scaled);
                mine.lowest = fminf(mine.lowest, entry.score);
                if (entry.score >= draw.likely) {
                    // Greedy decoding has no noise, so the lowest id wins a tie.
                    const float noisy = draw.coldness > 0 ? scaled + noise(entry.token, draw.key) : 0;
                    mine.best = first_of(mine.best, {noisy, entry.token});
                }
            }
        }
    }
    return across_block(mine);
}

// The bound that k tokens rank before: bisect the scores, and then the ids of those that tie.
__device__ Rank top_k_bound(Draw draw, u32 k, float floor, u32 columns) {
    draw.likely = POISON;
    float low = floor, high = draw.peak;
    u32 first = 0, end = columns;
    Rank bound;
    // If `high` falls below `low`, fewer than k reach the floor.
    for (u32 step = 0; step < 320 && low <= high; step++) {
        const float middle = 0.5f * low + 0.5f * high;
        const bool ties = low == high;
        bound = {middle > low ? middle : high, ties ? (first + end + 1) / 2 : NONE};
        const Tally found = survey(draw, bound);
        if (found.count == k || first + 1 >= end) break;
        if (ties) (found.count < k ? first : end) = bound.token;
        else if (found.count < k) high = found.next;
        else low = found.lowest;
    }
    return bound;
}

__device__ u32 drawn_token(Draw draw, const Settings& wish, u32 columns) {
    const bool is_greedy = wish.temperature == 0;
    draw.coldness = is_greedy ? 0 : 1 / wish.temperature;
    draw.likely = draw.peak + wish.temperature * logf(fmaxf(wish.min_p, 1e-30f));
    draw.key = {mixed(mixed(wish.position + wish.key_low) ^ wish.key_high),
                mixed(mixed(wish.position + wish.key_high) + wish.key_low)};

    Rank bound = {fmaxf(draw.peak - NOISE_SPAN * wish.temperature, ALLOWED), NONE};
    if (wish.top_k && !is_greedy) bound = top_k_bound(draw, wish.top_k, bound.score, columns);
    // The best token is in the nucleus if those before it weigh less than that. If not, neither
    // is any after it, and the best of those before it is next to be tried.
    u32 token = NONE;
    float nucleus = 0;
    while (true) {
        const Tally found = survey(draw, bound);
        if (!found.count || found.mass < nucleus) return token;
        if (token == NONE) nucleus = wish.top_p * found.mass;
        token = found.best.token;
        if (wish.top_p >= 1 || is_greedy) return token;
        bound = {element(draw.scores[token / 4], token % 4), token};
    }
}

// The best logit that ranks after `last`, of every `stride`-th from `first`.
__device__ Rank best_after(Rank last, const float* logits, u32 columns, u32 first, u32 stride) {
    Rank best;
    #pragma unroll 8
    for (u32 token = first; token < columns; token += stride) {
        const Rank entry = {clamped(logits[token]), token};
        if (is_before(last, entry)) best = first_of(best, entry);
    }
    return best;
}

// A tournament: each thread fields the best of its logits, and all search for a winner's successor.
__device__ void rank_logprobs(const float* logits, u32 columns, u32 token, u32 count, u32* ranked, float* logprobs) {
    Rank champion = best_after({POISON, 0}, logits, columns, threadIdx.x, THREADS);
    Rank winner = across_block({champion}).best;
    const float peak = winner.score;
    float mass = 0;
    #pragma unroll 8
    for (u32 i = threadIdx.x; i < columns; i += THREADS) mass += expf(clamped(logits[i]) - peak);
    const float log_mass = logf(across_block({Rank(), mass}).mass);
    if (threadIdx.x == 0) {
        ranked[0] = token;
        logprobs[0] = clamped(logits[token]) - peak - log_mass;
    }
    for (u32 place = 1; place <= count; place++) {
        const u32 owner = winner.token % THREADS;
        const Rank mine = best_after(winner, logits, columns, owner + threadIdx.x * THREADS, THREADS * THREADS);
        const Rank successor = across_block({mine}).best;
        if (threadIdx.x == owner) {
            ranked[place] = winner.token;
            logprobs[place] = winner.score - peak - log_mass;
            champion = successor;
        }
        winner = across_block({champion}).best;
    }
}

#buffer const float* logits
#buffer const Settings* settings
#buffer const float4* scores
#buffer const float* peaks
#buffer u32* picks
#buffer u32* ranked
#buffer float* logprobs

extern "C" __global__ void __launch_bounds__(THREADS) sample_draw(${parameters()}) {
    follow_earlier_kernels();
    const u32 row = blockIdx.x, cells = tiles * CELLS;
    const Settings wish = settings[row];
    ranked += row * RANKED;
    logprobs += row * RANKED;
    if (threadIdx.x < RANKED) {
        ranked[threadIdx.x] = 0;
        logprobs[threadIdx.x] = 0;
    }

    u32 token = 0, status = ${DRAWN};
    if (wish.used) {
        Draw draw = {scores + row * cells * CELL_QUADS, peaks + row * cells, cells, LOWEST};
        #pragma unroll 4
        for (u32 cell = threadIdx.x; cell < cells; cell += THREADS) draw.peak = fmaxf(draw.peak, draw.peaks[cell]);
        draw.peak = across_block({{draw.peak}}).best.score;
        if (draw.peak > LARGEST) {
            status = ${NOT_FINITE};
        } else if (wish.forced < 0 && draw.peak < ALLOWED) {
            status = ${NOTHING_ALLOWED};
        } else {
            token = wish.forced < 0 ? drawn_token(draw, wish, columns) : wish.forced;
            if (wish.logprobs >= 0) {
                rank_logprobs(logits + row * columns, columns, token, min(u32(wish.logprobs), columns), ranked, logprobs);
            }
        }
    }
    if (threadIdx.x == 0) {
        picks[row] = token;
        picks[gridDim.x + row] = status;
    }
}
