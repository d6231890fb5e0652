// A causal convolution of TAPS tokens along each channel, and then perhaps SiLU. A thread slides
// over up to TOKENS tokens of one channel of one sequence.
//
// `history` is [slot][TAPS - 1][channel], the inputs before a run. The thread that starts a run
// is the only one to read them, and so also replaces them.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/runs.cu"

constexpr u32 TOKENS = ${TOKENS}, TAPS = ${TAPS}, PAST = TAPS - 1;
constexpr bool SILU = ${int(SILU)};

#buffer const float* x
#buffer const float* weight
#buffer float* history
#buffer float* out

extern "C" __global__ void __launch_bounds__(THREADS) causal_conv(${parameters()}) {
    follow_earlier_kernels();
    const auto runs = THE_RUNS;
    const u32 across = ceil_div(channels, THREADS), channel = blockIdx.x % across * THREADS + threadIdx.x;
    const Tile tile = runs.sequences.tile_at(blockIdx.x / across, 1, TOKENS);
    if (blockIdx.x % across == 0) {
        runs.sequences.check_start(blockIdx.x / across, fault, start_check);
        const u32 token = tile.first + threadIdx.x;
        if (threadIdx.x < TOKENS && token < tile.rows && tile.sequence < sequences) {
            const int position = positions[tile.first_row + token], before = positions[tile.first_row + max(token, 1) - 1];
            if (position < -1 || (token > 0 && position >= 0 && (before < 0 || position - 1 != before))) {
                report(fault, position_check, position);
            }
        }
    }
    const Run run = runs.of(tile.sequence, tile.first_row, tile.rows);
    if (channel >= channels) return;

    x += tile.first_row * channels + channel;
    out += tile.first_row * channels + channel;
    for (u32 token = max(tile.first, run.tokens); token < min(tile.first + TOKENS, tile.rows); token++) out[token * channels] = 0;
    if (tile.first >= run.tokens) return;

    history += channel;
    // `index` counts from the oldest of the history.
    const auto input_at = [=](u32 index) {
        if (index >= PAST) return index - PAST < run.tokens ? x[(index - PAST) * channels] : 0.0f;
        return run.is_fresh ? 0.0f : history[(run.source * PAST + index) * channels];
    };

    float inputs[PAST + TOKENS];
    #pragma unroll
    for (u32 i = 0; i < PAST + TOKENS; i++) inputs[i] = input_at(tile.first + i);
    #pragma unroll
    for (u32 token = 0; token < TOKENS; token++) {
        if (tile.first + token >= run.tokens) break;
        float sum = 0;
        #pragma unroll
        for (u32 i = 0; i < TAPS; i++) sum = fmaf(weight[channel * TAPS + i], inputs[token + i], sum);
        out[(tile.first + token) * channels] = SILU ? __fdividef(sum, 1 + __expf(fminf(-sum, 80))) : sum;
    }
    if (tile.first == 0) {
        #pragma unroll
        for (u32 i = 0; i < PAST; i++) history[(run.slot * PAST + i) * channels] = input_at(run.tokens + i);
    }
}
