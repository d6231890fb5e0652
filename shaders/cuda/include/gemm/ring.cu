// The pipeline from sm_80. While the warps multiply one step, `cp.async` brings the next
// STAGES - 1 into rings in shared memory. Activations arrive as they are used. Weights arrive
// packed, and their slot is free again once they are decoded, so their ring has one slot less.
#include "include/copy_async.cu"

constexpr int STAGES = ${STAGES}, STEPS_AHEAD = STAGES - 1;

// One group of packed weights for each thread.
struct PackedLines { uint4 bytes[LINES_AT_ONCE * ${PACKED_LINE_BYTES} / sizeof(uint4)]; };

// Gives each item that a format's `load` asks for a place, in the order of its requests. The items
// of adjacent threads are adjacent. No copy is smaller than a word, so a smaller item comes with the
// word around it. The four threads of a line share one header.
struct Slots {
    char* next;

    __device__ char* take(u32 bytes, u32 sharing_threads = 1) {
        char* mine = next + threadIdx.x / sharing_threads * bytes;
        next += THREADS / sharing_threads * bytes;
        return mine;
    }

    template <class Item>
    static constexpr u32 COPIED_BYTES = sizeof(Item) < 4 ? 4 : sizeof(Item);
};

// Two readers for include/weights.cu. The first starts the copies, and the second reads them back.
struct SlotFiller : Slots {
    template <class Item>
    __device__ Item item(const Item* at) {
        const size_t address = reinterpret_cast<size_t>(at);
        const void* start = reinterpret_cast<const void*>(sizeof(Item) < 4 ? address / 4 * 4 : address);
        copy_async<COPIED_BYTES<Item>>(take(COPIED_BYTES<Item>), start);
        return {};
    }

    __device__ uint4 header(const uint4* at) {
        char* slot = take(sizeof(uint4), DEPTH);
        if (Source::depth() == 0) copy_async<sizeof(uint4)>(slot, at);
        return {};
    }
};

struct SlotReader : Slots {
    template <class Item>
    __device__ Item item(const Item* at) {
        const u32 place_in_word = sizeof(Item) < 4 ? reinterpret_cast<size_t>(at) % 4 : 0;
        return *reinterpret_cast<const Item*>(take(COPIED_BYTES<Item>) + place_in_word);
    }

    __device__ uint4 header(const uint4*) { return *reinterpret_cast<const uint4*>(take(sizeof(uint4), DEPTH)); }
};

struct Pipeline {
    struct Stages {
        TokenLines x[STAGES];
        PackedLines weights[STEPS_AHEAD][WEIGHT_LINES];
    };

    Stages& stages;
    const Source& source;
    int end_step;
    // The slots of the current step, and the one of x that the step before has left.
    int x_slot = 0, w_slot = 0, free_x_slot = STAGES - 1;

    __device__ Pipeline(Stages& stages, const Source& source, Piece piece) : stages(stages), source(source), end_step(piece.end_step) {
        __syncthreads();  // Some warps may still be multiplying the piece before.
        #pragma unroll 1
        for (int slot = 0; slot < STEPS_AHEAD; slot++) start_copies(piece.first_step + slot, slot, slot);
    }

    // After it, no warp is still multiplying the step before.
    __device__ const TokenLines& arrive() const {
        wait_for_copies<STEPS_AHEAD - 1>();
        __syncthreads();
        return stages.x[x_slot];
    }

    __device__ Packed packed(int i, int step) const { return source.read_weights(SlotReader{slots(w_slot, i)}, i, step); }

    // Call it once all threads have decoded `step`.
    __device__ void fetch_ahead(int step) {
        start_copies(step + STEPS_AHEAD, free_x_slot, w_slot);
        free_x_slot = x_slot;
        x_slot = x_slot == STAGES - 1 ? 0 : x_slot + 1;
        w_slot = w_slot == STEPS_AHEAD - 1 ? 0 : w_slot + 1;
    }

    __device__ Slots slots(int slot, int i) const { return {reinterpret_cast<char*>(&stages.weights[slot][i])}; }

    // A step past the end makes an empty batch, so that a wait always leaves the same number.
    __device__ void start_copies(int step, int to_x_slot, int to_w_slot) const {
        if (step < end_step) {
            #pragma unroll
            for (int i = 0; i < WEIGHT_LINES; i++) source.read_weights(SlotFiller{slots(to_w_slot, i)}, i, step);
            if (source.fetches_tokens()) copy_tokens(step, stages.x[to_x_slot]);
        }
        commit_copies();
    }

    __device__ void copy_tokens(int step, TokenLines& x) const {
        const int depth = source.depth();
        const bool exists = source.has_group(step);
        #pragma unroll
        for (int i = 0; i < TOKEN_LINES; i++) {
            Line& line = x.lines[source.line(i)];
            copy_async<16>(&line.halves[depth][0], source.x_half(i, step, 0), exists);
            copy_async<16>(&line.halves[depth][1], source.x_half(i, step, 1), exists);
            const float2* pair = source.x_scale_and_sum(i, step);
            if (IS_INT8) copy_async<4>(&of_group(line.scales, depth), &pair->x, exists);
            if (HAS_OFFSETS) copy_async<4>(&of_group(x.sums[source.line(i)], depth), &pair->y, exists);
        }
    }
};
