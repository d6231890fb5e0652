// The first half of a gated delta layer: a causal convolution of TAPS tokens along each channel,
// then SiLU. A thread slides over up to TOKENS tokens of one channel of one sequence.
//
// `history` is [slot][TAPS - 1][channel], the inputs before a run. The thread that starts a run
// is the only one to read them, and so also replaces them.
#set PAST = range(TAPS - 1)

var<storage, read> x: array<f32>;
var<storage, read> weight: array<f32>;
var<storage, read_write> history: array<f32>;
var<storage, read_write> out: array<f32>;

#include "include/entry.wgsl"
#include "include/fault.wgsl"
#include "include/runs.wgsl"

const TOKENS = ${TOKENS}u;
const PAST = ${TAPS - 1}u;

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
    if tile.first >= found.tokens || channel >= params.channels {
        return;
    }

#for i in range(TAPS)
    let tap${i} = weight[channel * ${TAPS}u + ${i}u];
#endfor
#for i in PAST
    var input${i} = input_at(tile, found, tile.first + ${i}u, channel);
#endfor
    for (var token = tile.first; token < min(tile.first + TOKENS, found.tokens); token++) {
        let at = (tile.first_row + token) * params.channels + channel;
        let input${TAPS - 1} = x[at];
        let sum = ${" + ".join("tap%d * input%d" % (i, i) for i in range(TAPS))};
        out[at] = sum / (1.0 + exp(min(-sum, 80.0)));
#for i in PAST
        input${i} = input${i + 1};
#endfor
    }
    if tile.first == 0u {
#for i in PAST
        history[(found.slot * PAST + ${i}u) * params.channels + channel] = input_at(tile, found, found.tokens + ${i}u, channel);
#endfor
    }
}
