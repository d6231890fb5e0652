// What both halves of `sample` share. graph/ops/sampling.py explains the fields and constants.
//
// A row of `scores` is padded to whole tiles of 2,048. Each tile is 64 cells, and cell c has the
// tile's quads c, c + 64, ... c + 448, so that threads with adjacent cells read adjacent quads.
// `peaks` has the largest score of each cell, or POISON if a logit was not finite.
struct Settings {
    used: u32, forced: i32, mask: i32,
    temperature: f32, top_k: u32, top_p: f32, min_p: f32,
    repetition: f32, presence: f32, frequency: f32, logprobs: i32,
    key_low: u32, key_high: u32, position: u32,
    first_edit: u32, end_edit: u32, first_fed: u32, end_fed: u32,
}

var<storage, read> logits: array<f32>;
var<storage, read> settings: array<Settings>;

const CELLS = 64u;
const CELL_QUADS = 8u;
const TILE = 4u * CELL_QUADS * CELLS;
const LARGEST = ${LARGEST}f;
const POISON = 1e38f;

fn clamped(x: f32) -> f32 {
    return clamp(x, -LARGEST, LARGEST);
}
