// A sequence's run of tokens in a recurrent layer. Its rows have consecutive positions, and then
// -1. `slots` says where each sequence keeps its state, which counts as zeros at position 0.
#include "include/sequences.wgsl"

var<storage, read> positions: array<i32>;
var<storage, read> slots: array<i32>;

struct Run { tokens: u32, slot: u32, is_fresh: bool }

fn run_of(sequence: u32, first_row: u32, rows: u32) -> Run {
    var tokens = 0u;
    for (var step = 1u << firstLeadingBit(rows | 1u); step > 0u; step /= 2u) {
        if sequence < params.sequences && tokens + step <= rows && positions[first_row + tokens + step - 1u] >= 0 {
            tokens += step;
        }
    }
    var found = Run(0u, 0u, true);
    if tokens > 0u {
        let slot = slots[sequence];
        if u32(slot) < params.slot_count {
            found = Run(tokens, u32(slot), positions[first_row] == 0);
        } else {
            report(params.slot_check, slot);
        }
    }
    return found;
}
