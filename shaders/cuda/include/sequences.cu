// Several sequences in one step. Sequence s has the rows from starts[s] up to starts[s + 1], and
// one more, numbered `count`, has the padding that is left.

// `first` counts items from the sequence's start. It is past their end in a spare tile.
struct Tile { u32 sequence, first_row, rows, first; };

struct Sequences {
    const int* starts;
    u32 count, rows;

    __device__ u32 start_of(u32 sequence) const { return sequence > count ? rows : min(u32(starts[sequence]), rows); }

    // Each sequence has `per_row` items a row, and is cut into tiles of `size` items. Its first
    // tile has the number start * per_row / size + sequence, which leaves room for every remainder.
    __device__ Tile tile_at(u32 number, u32 per_row, u32 size) const {
        u32 sequence = 0;
        for (u32 step = 0x80000000 >> __clz(count); step > 0; step /= 2) {
            const u32 later = sequence + step;
            if (later <= count && start_of(later) * per_row / size + later <= number) sequence = later;
        }
        const u32 start = sequence ? start_of(sequence) : 0;
        return {sequence, start, max(start_of(sequence + 1), start) - start, (number - start * per_row / size - sequence) * size};
    }

    // There are more tiles than sequences, so each tile checks one start.
    __device__ void check_start(u32 number, int2* fault, u32 check) const {
        if (number > count) return;
        const u32 start = starts[number];
        if (number ? start > rows || start < start_of(number - 1) : start != 0) report(fault, check, start);
    }
};
