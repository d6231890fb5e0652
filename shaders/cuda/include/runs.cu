// A sequence's run of tokens in a recurrent layer. Its rows have consecutive positions, and then
// -1. `slots` has `slot_step` entries for each sequence: it reads its state from the first, and
// writes it to the last. The state counts as zeros at position 0.
#include "include/fault.cu"
#include "include/sequences.cu"

struct Run { u32 tokens, source, slot; bool is_fresh; };

struct Runs {
    Sequences sequences;
    const int *positions, *slots;
    int2* fault;
    u32 slot_step, slot_count, slot_check;

    __device__ Run of(u32 sequence, u32 first_row, u32 rows) const {
        u32 tokens = 0;
        for (u32 step = 0x80000000 >> __clz(rows | 1); step > 0 && sequence < sequences.count; step /= 2) {
            if (tokens + step <= rows && positions[first_row + tokens + step - 1] >= 0) tokens += step;
        }
        if (!tokens) return {};
        const u32 source = slots[sequence * slot_step], slot = slots[(sequence + 1) * slot_step - 1];
        if (max(source, slot) < slot_count) return {tokens, source, slot, positions[first_row] == 0};
        report(fault, slot_check, max(source, slot));
        return {};
    }
};

#buffer const int* positions
#buffer const int* slots
#buffer const int* starts
#buffer int2* fault
#define THE_RUNS Runs{{starts, sequences, rows}, positions, slots, fault, slot_step, slot_count, slot_check}
