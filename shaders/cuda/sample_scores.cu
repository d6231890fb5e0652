// The first half of `sample`: logits become scores, by penalties, bias and mask. A block edits one
// tile in shared memory, and then each thread writes a cell of it, and that cell's peak.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/sample.cu"

struct Edit { u32 token; int count; float bias; };

#buffer const float* logits
#buffer const Settings* settings
#buffer const Edit* edits
#buffer const u32* masks
#buffer const u32* fed
#buffer float4* scores
#buffer float* peaks

extern "C" __global__ void __launch_bounds__(THREADS) sample_scores(${parameters()}) {
    follow_earlier_kernels();
    __shared__ __align__(16) float tile[TILE];
    const u32 row = blockIdx.x / tiles, start = blockIdx.x % tiles * TILE;
    const Settings wish = settings[row];
    if (!wish.used) return;
    logits += row * columns;

    // It starts from the logit, so of two edits of one token the later holds.
    const auto apply = [&](Edit edit) {
        if (edit.token - start >= TILE) return;
        for (u32 i = wish.first_fed; i < wish.end_fed; i++) {
            if (fed[i] == edit.token) edit.count = max(edit.count, 0) + 1;
        }
        float score = clamped(logits[edit.token]);
        if (edit.count >= 0) score = score > 0 ? score / wish.repetition : score * wish.repetition;
        if (edit.count > 0) score -= wish.presence + wish.frequency * edit.count;
        tile[edit.token - start] = clamped(score + edit.bias);
    };

    float peak = -LARGEST;
    #pragma unroll 16
    for (u32 step = 0; step < TILE / THREADS; step++) {
        const u32 i = step * THREADS + threadIdx.x;
        const float logit = start + i < columns ? logits[start + i] : -LARGEST;
        if (!isfinite(logit)) peak = POISON;
        tile[i] = clamped(logit);
    }
    __syncthreads();
    if (threadIdx.x == 0) {  // These are few, and may repeat.
        for (u32 i = wish.first_fed; i < wish.end_fed; i++) apply({fed[i], -1, 0});
    }
    __syncthreads();
    for (u32 i = wish.first_edit + threadIdx.x; i < wish.end_edit; i += THREADS) apply(edits[i]);
    __syncthreads();

    #pragma unroll
    for (u32 step = 0; step < CELL_QUADS; step++) {
        const u32 i = 4 * (step * CELLS + threadIdx.x);
        float4 quad = *reinterpret_cast<const float4*>(tile + i);
        if (wish.mask >= 0 && start + i < columns) {
            const u32 bits = masks[wish.mask * ceil_div(columns, 32) + (start + i) / 32] >> i % 32;
#for bit, lane in enumerate("xyzw")
            if (!(bits & ${1 << bit})) quad.${lane} = -LARGEST;
#endfor
        }
        scores[(blockIdx.x * TILE + i) / 4] = quad;
        peak = fmaxf(peak, fmaxf(fmaxf(quad.x, quad.y), fmaxf(quad.z, quad.w)));
    }
    peaks[blockIdx.x * CELLS + threadIdx.x] = peak;
}
