// The first half of `sample`: logits become scores, by penalties, bias and mask. A workgroup edits
// one tile in shared memory, and then each thread writes a cell of it, and that cell's peak.

#include "include/entry.wgsl"
#include "include/sample.wgsl"

struct Edit { token: u32, count: i32, bias: f32 }
var<storage, read> edits: array<Edit>;
var<storage, read> masks: array<u32>;
var<storage, read> fed: array<u32>;
var<storage, read_write> scores: array<vec4<f32>>;
var<storage, read_write> peaks: array<f32>;

var<workgroup> tile: array<f32, TILE>;

// It starts from the logit, so of two edits of one token the later holds.
fn apply(edit: Edit, row: u32, start: u32) {
    if edit.token - start >= TILE {
        return;
    }
    let wish = settings[row];
    var count = edit.count;
    for (var i = wish.first_fed; i < wish.end_fed; i++) {
        count = select(count, max(count, 0) + 1, fed[i] == edit.token);
    }
    var score = clamped(logits[row * params.columns + edit.token]);
    if count >= 0 {
        score = select(score * wish.repetition, score / wish.repetition, score > 0.0);
    }
    if count > 0 {
        score -= wish.presence + wish.frequency * f32(count);
    }
    tile[edit.token - start] = clamped(score + edit.bias);
}

fn run(group: u32, thread: u32) {
    let row = group / params.tiles;
    let start = group % params.tiles * TILE;
    let wish = settings[row];
    let end = select(0u, params.columns, wish.used != 0u);

    var peak = -LARGEST;
    for (var i = thread; i < TILE; i += THREADS) {
        var logit = -LARGEST;
        if start + i < end {
            logit = logits[row * params.columns + start + i];
        }
        peak = select(peak, POISON, (bits_of(logit) & 0x7f800000u) == 0x7f800000u);
        tile[i] = clamped(logit);
    }
    workgroupBarrier();
    if thread == 0u {  // These are few, and may repeat.
        for (var i = wish.first_fed; i < wish.end_fed; i++) { apply(Edit(fed[i], -1, 0.0), row, start); }
    }
    workgroupBarrier();
    for (var i = wish.first_edit + thread; i < wish.end_edit; i += THREADS) {
        apply(edits[i], row, start);
    }
    workgroupBarrier();

    for (var i = 4u * thread; i < TILE && end > 0u; i += 4u * THREADS) {
        var quad = vec4(tile[i], tile[i + 1u], tile[i + 2u], tile[i + 3u]);
        if wish.mask >= 0 && start + i < end {
            let word = masks[u32(wish.mask) * ceil_div(end, 32u) + (start + i) / 32u];
            let bits = vec4(word >> (i % 32u)) & vec4(1u, 2u, 4u, 8u);
            quad = select(quad, vec4(-LARGEST), bits == vec4(0u));
        }
        scores[(group * TILE + i) / 4u] = quad;
        peak = max(peak, max(max(quad.x, quad.y), max(quad.z, quad.w)));
    }
    peaks[group * CELLS + thread] = peak;
}
