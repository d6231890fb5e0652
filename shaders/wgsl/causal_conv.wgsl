// A causal convolution of TAPS tokens along each channel, and then perhaps SiLU. A thread slides
// over up to TOKENS tokens of one channel of one sequence.
//
// `history` is [slot][TAPS - 1][channel], the inputs before a run. The thread that starts a run
// is the only one to read them, and so also replaces them.

var<storage, read> x: array<f32>;
var<storage, read> weight: array<f32>;
var<storage, read_write> history: array<f32>;
var<storage, read_write> out: array<f32>;

#include "include/entry.wgsl"
#include "include/fault.wgsl"
#include "include/runs.wgsl"

const TOKENS = ${TOKENS}u;
const TAPS = ${TAPS}u;
const PAST = TAPS - 1u;

// `index` counts from the oldest of the history.
fn input_at(tile: Tile, found: Run, index: u32, channel: u32) -> f32 {
    var value = 0.0;
    if index >= PAST {
        value = x[(tile.first_row + index - PAST) * params.channels + channel];
    } else if !found.is_fresh {
        value = history[(found.source * PAST + index) * params.channels + channel];
    }
    return value;
}

fn check_position(tile: Tile, token: u32) {
    let position = positions[tile.first_row + token];
    let before = positions[tile.first_row + max(token, 1u) - 1u];
    if position < -1 || (token > 0u && position >= 0 && (before < 0 || position != before + 1)) {
        report(params.position_check, position);
    }
}

fn run(group: u32, thread: u32) {
    let across = ceil_div(params.channels, THREADS);
    let channel = group % across * THREADS + thread;
    let tile = tile_at(group / across, 1u, TOKENS);
    if group % across == 0u {
        check_start(group / across);
        if thread < TOKENS && tile.first + thread < tile.rows && tile.sequence < params.sequences {
            check_position(tile, tile.first + thread);
        }
    }
    let found = run_of(tile.sequence, tile.first_row, tile.rows);
    if channel >= params.channels {
        return;
    }
    for (var token = max(tile.first, found.tokens); token < min(tile.first + TOKENS, tile.rows); token++) {
        out[(tile.first_row + token) * params.channels + channel] = 0.0;
    }
    if tile.first >= found.tokens {
        return;
    }

    var taps: array<f32, TAPS>;
    #pragma unroll
    for (var i = 0u; i < TAPS; i++) { taps[i] = weight[channel * TAPS + i]; }
    // The window, whose last place is the token's own.
    var inputs: array<f32, TAPS>;
    #pragma unroll
    for (var i = 0u; i < PAST; i++) { inputs[i] = input_at(tile, found, tile.first + i, channel); }

    for (var token = tile.first; token < min(tile.first + TOKENS, found.tokens); token++) {
        let at = (tile.first_row + token) * params.channels + channel;
        inputs[PAST] = x[at];
        var sum = 0.0;
        #pragma unroll
        for (var i = 0u; i < TAPS; i++) { sum += taps[i] * inputs[i]; }
#if SILU
        sum /= 1.0 + exp(min(-sum, 80.0));
#endif
        out[at] = sum;
        #pragma unroll
        for (var i = 0u; i < PAST; i++) { inputs[i] = inputs[i + 1u]; }
    }
    if tile.first == 0u {
        #pragma unroll
        for (var i = 0u; i < PAST; i++) {
            history[(found.slot * PAST + i) * params.channels + channel] = input_at(tile, found, found.tokens + i, channel);
        }
    }
}
