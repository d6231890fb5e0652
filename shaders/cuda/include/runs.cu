// A sequence's run of tokens in a recurrent layer. Its rows have consecutive positions, and then
// -1. `slots` says where each sequence keeps its state, which counts as zeros at position 0.
#include "include/fault.cu"
#include "include/sequences.cu"

struct Run { u32 tokens, slot; bool is_fresh; };

struct Runs {
    Sequences sequences;
    const int *positions, *slots;
    int2* fault;
    u32 slot_count, slot_check;

    __device__ Run of(u32 sequence, u32 first_row, u32 rows) const {
        u32 tokens = 0;
        for (u32 step = 0x80000000 >> __clz(rows | 1); step > 0 && sequence < sequences.count; step /= 2) {
            if (tokens + step <= rows && positions[first_row + tokens + step - 1] >= 0) tokens += step;
        }
        if (!tokens) return {};
        const u32 slot = slots[sequence];
        if (slot < slot_count) return {tokens, slot, positions[first_row] == 0};
        report(fault, slot_check, slot);
        return {};
    }
};

#buffer const int* positions
#buffer const int* slots
#buffer const int* starts
#buffer int2* fault
#define THE_RUNS Runs{{starts, sequences, rows}, positions, slots, fault, slot_count, slot_check}
