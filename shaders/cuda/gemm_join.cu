// Adds up the parts of the tiles that gemm.cu shared between blocks, and applies the epilogue.
// A thread takes four adjacent rows of one token. It adds in the order of the columns, so the
// result never depends on which block ended first.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/gemm/schedule.cu"
#include "include/gemm/output.cu"

#buffer const float4* partial

extern "C" __global__ void __launch_bounds__(THREADS) gemm_join(${parameters()}) {
    follow_earlier_kernels();
    const Schedule schedule = SCHEDULE;
    const u32 quads_per_token = tile_rows / 4, quads_per_tile = tile_tokens * quads_per_token;
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const u32 tile = whole_tiles + index / quads_per_tile, quad = index % quads_per_tile;
    const u32 token = tile % token_tiles * tile_tokens + quad / quads_per_token;
    const u32 row = tile / token_tiles * tile_rows + quad % quads_per_token * 4;
    if (token >= tokens || row >= w_rows) return;

    float4 sums = {};
    const u32 last_block = schedule.block_of(tile, steps - 1);
    #pragma unroll 4
    for (u32 block = schedule.block_of(tile, 0); block <= last_block; block++) {
        sums = sums + partial[schedule.part_of(block, tile) * quads_per_tile + quad];
    }
    const Quad quads[] = {{sums, token, true}};
    finish_quads(EPILOGUE_OF_w, quads, row, w_rows);
}
