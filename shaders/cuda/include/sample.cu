// What both halves of `sample` share. graph/ops/sampling.py explains the fields and constants.
//
// A row of `scores` is padded to whole tiles of 2,048. Each tile is 64 cells, and cell c has the
// tile's quads c, c + 64, ... c + 448, so that threads with adjacent cells read adjacent quads.
// `peaks` has the largest score of each cell, or POISON if a logit was not finite.
struct Settings {
    u32 used; int forced, mask;
    float temperature; u32 top_k; float top_p, min_p;
    float repetition, presence, frequency; int logprobs;
    u32 key_low, key_high, position;
    u32 first_edit, end_edit, first_fed, end_fed;
};

constexpr u32 CELLS = 64;
constexpr u32 CELL_QUADS = 8;
constexpr u32 TILE = 4 * CELL_QUADS * CELLS;
constexpr float LARGEST = ${LARGEST}f;
constexpr float POISON = 1e38f;

__device__ float clamped(float x) { return fminf(fmaxf(x, -LARGEST), LARGEST); }
