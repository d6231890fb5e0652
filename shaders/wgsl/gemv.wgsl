// x @ W.T for up to eight TOKENS in one pass over the weights, which is what bounds decoding.
//
// A team of LANES threads owns ROWS rows. Its lanes take adjacent runs of RUN units along a row,
// so that with a RUN of 1 their 16-byte loads coalesce. Each activation that a thread loads serves
// all its rows, and each unit of weights serves all tokens. A workgroup's teams make a tile.
//
// MATRICES that read the same x share the launch. Their tiles follow each other or, if GATED, each
// team computes both, and the second's epilogue takes the first's value.
//
// include/gemv_activations.wgsl provides x, and include/gemv_matrix.wgsl multiplies it by a matrix.
const TOKENS = ${TOKENS}u;
const LANES = ${LANES}u;
const ROWS = ${ROWS}u;
const RUN = ${RUN}u;
const TEAMS = THREADS / LANES;
const TILE_TOKENS = TOKENS;

#include "include/entry.wgsl" WITH_SUBGROUP_SIZE=True
#include "include/unit.wgsl"
#include "include/tokens.wgsl"
#include "include/team.wgsl" TOKENS * ROWS
#include "include/gemv_activations.wgsl"
#for W, FORMAT, EPILOGUE in MATRICES
#include "include/gemv_matrix.wgsl" W, FORMAT, EPILOGUE
#endfor

fn run(group: u32, thread: u32, subgroup_size: u32) {
    // Workgroups for different tokens of the same rows are neighbours, and share them in cache.
    let passes = params.groups / params.row_groups;
    let tokens = tokens_of(group % passes);
    if HAS_EXPERTS && tokens.count == 0u { return; }
    prepare_activations(tokens, thread);

    // The tiles of this workgroup, from the first up to the second.
    let tiles = (group / passes + vec2(0u, 1u)) * ceil_div(params.row_tiles, params.row_groups);
#for W, _, EPILOGUE in MATRICES
#if EPILOGUE.stores
    ${W}_multiply_tiles(tiles, tokens, thread, subgroup_size);
#endif
#endfor
}
