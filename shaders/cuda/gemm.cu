// x @ W.T for many tokens: packed weights by int8 activations, or f16 or bf16 by their own type.
//
// A block makes a tile of ROWS by TOKENS results. It walks along the rows in steps of four groups,
// where a group is 32 bytes of activations. A step has three phases:
//
//   arrive    its packed weights and its activations have come from global memory
//   decode    each thread turns two groups of weights into int8, in shared memory
//   multiply  each warp adds to its 32 rows, while the operands of later steps are on their way
//
// The parts are in include/gemm/:
//
//   schedule.cu                 which tiles, and which steps of them, a block takes
//   layout.cu                   the tiles in shared memory, and the results that a lane holds
//   source.cu                   which groups a thread fetches, and their decoding
//   ring.cu, or registers.cu    how they travel: by `cp.async` from sm_80, or through registers
//   int8.cu, half.cu, dp4a.cu   the arithmetic: on tensor cores, or without
//   offsets.cu                  the rest of it, for formats whose weights have an offset
//   output.cu                   the epilogue
#set INT8 = FORMAT not in ("f16", "bf16")
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/weights.cu" [FORMAT]
#include "include/tokens.cu" TILE_TOKENS=TOKENS
#include "include/gemm/schedule.cu"
#include "include/gemm/layout.cu"
#include "include/gemm/source.cu" INT8
#if STAGES
#include "include/gemm/ring.cu"
#else
#include "include/gemm/registers.cu"
#endif
#if not INT8
#include "include/gemm/half.cu"
#elif TENSOR_CORES
#include "include/gemm/int8.cu"
#else
#include "include/gemm/dp4a.cu"
#endif
#include "include/gemm/offsets.cu"
#include "include/gemm/output.cu"

// A tile of sums for each piece that is less than a whole tile, by token and then by row.
#buffer float* partial

struct Shared {
    Pipeline::Stages stages;
    WeightTile weights;
};
static_assert(sizeof(Shared) == ${SHARED_BYTES}, "backends/cuda/gemm.py must count the same bytes");

__device__ __forceinline__ void multiply_piece(const Source& source, Piece piece, Place place, u32 token_count, Sums& sums) {
    extern __shared__ uint4 shared_memory[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const Multiplier multiplier{place};
    const SmallProduct offsets{place};
    Pipeline pipeline(shared.stages, source, piece);
    #pragma unroll 1
    for (int step = piece.first_step; step < piece.end_step; step++) {
        const TokenLines& x = pipeline.arrive();
        #pragma unroll
        for (int i = 0; i < WEIGHT_LINES; i++) source.decode(pipeline.packed(i, step), i, step, shared.weights);
        source.sum_low_halves(x, shared.weights);
        __syncthreads();
        pipeline.fetch_ahead(step);
        multiplier.add_products(shared.weights, x, token_count, sums);
        if (HAS_OFFSETS) offsets.add(shared.weights.per_sum, x.sums, token_count, sums);
        if (HAS_OFFSETS && HAS_HALVES) offsets.add(shared.weights.per_low_sum, shared.weights.low_sums, token_count, sums);
    }
}

// The sums of a whole tile go through the epilogue. Those of a streamed one go to its `part`.
__device__ __forceinline__ void store_piece(
    Sums& sums, Place place, TokenTile tile, u32 first_row, u32 rows, const Scale* x_scales, w_Epilogue output, float* part
) {
    #pragma unroll 1
    for (u32 chunk = 0; chunk * CHUNK_TOKENS < tile.count; chunk++) {
        Quad quads[LANE_TOKENS];
        #pragma unroll
        for (int t = 0; t < LANE_TOKENS; t++) {
            const u32 token = place.token(chunk, t);
            quads[t] = {sums.chunks[0].rows_of(t), tile.slot(token), token < tile.count};
#if not INT8
            quads[t].sums = quads[t].sums * x_scales[tile.source(token)];
#endif
            if (part) *reinterpret_cast<float4*>(part + token * ROWS + place.first_row()) = quads[t].sums;
        }
        if (!part) finish_quads(output, quads, first_row + place.first_row(), rows);
        sums.drop_first_chunk();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, ${RESIDENT_BLOCKS}) gemm(${parameters()}) {
    let_next_kernel_start();
#if EXPERTS
    wait_for_earlier_kernels();  // They choose the weights.
#endif
    const Schedule schedule = SCHEDULE;
    #pragma unroll 1
    for (Piece piece = schedule.first_piece(blockIdx.x); piece.exists(); piece = schedule.piece_after(piece)) {
        // Tiles for different tokens of the same rows are neighbours, and share those rows in L2.
        TokenTile tile = TOKENS_OF(piece.tile % token_tiles);
        if (tile.count == 0) return;
        const Source source(WEIGHTS_OF(w, Format), x_values, x_scales, columns, piece.tile / token_tiles * ROWS, tile);
        if (STARTS_EARLY) source.prefetch_weights(piece);
        wait_for_earlier_kernels();

        const Place place;
        Sums sums = {};
        multiply_piece(source, piece, place, tile.count, sums);

        // The tile is found again, so that the loop need not keep it in registers.
        piece.tile = kept(piece.tile);
        tile = TOKENS_OF(piece.tile % token_tiles);
        float* part = schedule.is_streamed(piece.tile) ? partial + schedule.part_of(blockIdx.x, piece.tile) * TOKENS * ROWS : nullptr;
        store_piece(sums, place, tile, piece.tile / token_tiles * ROWS, w_rows, x_scales, EPILOGUE_OF_w, part);
    }
}
