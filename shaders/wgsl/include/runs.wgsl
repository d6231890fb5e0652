// A sequence's run of tokens in a recurrent layer. Its rows have consecutive positions, and then
// -1. `slots` has `slot_step` entries for each sequence: it reads its state from the first, and
// writes it to the last. The state counts as zeros at position 0.
#include "include/sequences.wgsl"

var<storage, read> positions: array<i32>;
var<storage, read> slots: array<i32>;

struct Run { tokens: u32, source: u32, slot: u32, is_fresh: bool }

fn run_of(sequence: u32, first_row: u32, rows: u32) -> Run {
    var tokens = 0u;
    for (var step = 1u << firstLeadingBit(rows | 1u); step > 0u; step /= 2u) {
        if sequence < params.sequences && tokens + step <= rows && positions[first_row + tokens + step - 1u] >= 0 {
            tokens += step;
        }
    }
    var found = Run(0u, 0u, 0u, true);
    if tokens > 0u {
        let source = u32(slots[sequence * params.slot_step]);
        let slot = u32(slots[(sequence + 1u) * params.slot_step - 1u]);
        if max(source, slot) < params.slot_count {
            found = Run(tokens, source, slot, positions[first_row] == 0);
        } else {
            report(params.slot_check, i32(max(source, slot)));
        }
    }
    return found;
}
