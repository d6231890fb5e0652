// The tokens of a block's tile, of which there are at most TILE_TOKENS.
//
// With EXPERTS, the weights are a stack of matrices, and a tile's tokens all chose the same one.
// A result then has a slot for each of a token's choices. If EXPERTS is "grouped", `plan` is from
// group_experts.cu. If it is "each", `plan` is the ids, and a tile is one choice.
#takes TILE_TOKENS
constexpr u32 TILE_TOKENS = ${TILE_TOKENS};

struct TokenTile {
    u32 first, count;
#if EXPERTS
    u32 expert, choices;
    const u32* plan;
#endif

    // The row of the result. Tokens past the end repeat the last one, and must not be stored.
    __device__ u32 slot(u32 t) const {
        const u32 place = first + min(t, count - 1);
        return ${"plan[place]" if EXPERTS == "grouped" else "place"};
    }

    // The row of x.
    __device__ u32 source(u32 t) const { return slot(t)${" / choices" if EXPERTS else ""}; }
};

// WEIGHTS_OF is the matrix that the tokens of `tile` meet.
#if EXPERTS
#buffer const u32* plan

// There are none if the tile is spare, or if another piece of the weights holds its expert.
__device__ TokenTile tokens_of(u32 tile, const u32* plan, u32 choices, u32 first_expert, u32 experts) {
#if EXPERTS == "grouped"
    const u32 expert = plan[3 * tile], first = plan[3 * tile + 1], count = plan[3 * tile + 2];
#else
    const u32 expert = plan[tile], first = tile, count = 1;
#endif
    return {first, expert - first_expert < experts ? count : 0, expert, choices, plan};
}

#define TOKENS_OF(number) tokens_of(number, plan, choices, first_expert, experts)
#define WEIGHTS_OF(w, Format) Weights<Format>{w, w##_plane, w##_rows, (tile.expert - first_expert) * w##_rows}
#else
__device__ TokenTile tokens_of(u32 tile, u32 tokens) {
    return {tile * TILE_TOKENS, TILE_TOKENS == 1 ? 1 : min(TILE_TOKENS, tokens - tile * TILE_TOKENS)};
}

#define TOKENS_OF(number) tokens_of(number, tokens)
#define WEIGHTS_OF(w, Format) Weights<Format>{w, w##_plane, w##_rows}
#endif
