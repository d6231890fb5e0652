// Which work each block of gemm.cu takes.
//
// Each of the first `whole_tiles` blocks makes one tile. The other tiles would leave a last wave of
// blocks partly empty, so they are streamed: their steps are laid end to end, and each of the other
// blocks takes `span` of them. A span is shorter than a tile, so it has one or two pieces.
//
//   tile    |  0  |  1  |  2  |  3  |  4  |
//   block   |  0  |  1  | 2 | 3 | 4 | 5 |6|
//
// A block leaves the sums of each such piece in a part of `partial`, and gemm_join.cu adds them up.
struct Piece {
    u32 tile;
    int first_step, end_step;
    // The steps of its block that lie in the next tile.
    int steps_left;

    __device__ bool exists() const { return first_step < end_step; }
};

struct Schedule {
    u32 tiles, whole_tiles, steps, span;

    __device__ bool is_streamed(u32 tile) const { return tile >= whole_tiles; }

    __device__ Piece first_piece(u32 block) const {
        if (block < whole_tiles) return {block, 0, int(steps), 0};
        const u32 start = (block - whole_tiles) * span;
        const int first_step = start % steps, end_step = min(first_step + span, steps);
        return {whole_tiles + start / steps, first_step, end_step, first_step + int(span) - end_step};
    }

    __device__ Piece piece_after(Piece piece) const {
        return {piece.tile + 1, 0, piece.tile + 1 < tiles ? piece.steps_left : 0, 0};
    }

    // For a streamed tile.
    __device__ u32 block_of(u32 tile, u32 step) const { return whole_tiles + ((tile - whole_tiles) * steps + step) / span; }

    // From one piece to the next, the block or the tile goes up, so no two have the same sum.
    __device__ u32 part_of(u32 block, u32 tile) const { return (block - whole_tiles) + (tile - whole_tiles); }
};

#define SCHEDULE Schedule{tiles, whole_tiles, steps, span}
