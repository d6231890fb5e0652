// The tokens of a workgroup's tile, of which there are at most TILE_TOKENS.
//
// With EXPERTS, the weights are a stack of matrices, and a tile's tokens all chose the same one.
// A result then has a slot for each of a token's choices. If EXPERTS is "grouped", `plan` is from
// group_experts.wgsl. If it is "each", `plan` is the ids, and a tile is one choice.
struct Tokens { first: u32, count: u32 }

#if EXPERTS
var<storage, read> plan: array<u32>;
var<private> expert: u32;
#endif

// There are none if the tile is spare, or if another piece of the weights holds its expert.
fn tokens_of(tile: u32) -> Tokens {
#if EXPERTS
#set grouped = EXPERTS == "grouped"
    let chosen = plan[${"3u * " * grouped}tile];
    expert = chosen;
    let is_here = chosen - params.first_expert < params.experts;
    return Tokens(${"plan[3u * tile + 1u]" if grouped else "tile"}, select(0u, ${"plan[3u * tile + 2u]" if grouped else "1u"}, is_here));
#else
    return Tokens(tile * TILE_TOKENS, min(TILE_TOKENS, params.tokens - tile * TILE_TOKENS));
#endif
}

// The row of the result. Tokens past the end repeat the last one, and must not be stored.
fn slot(tokens: Tokens, t: u32) -> u32 {
    let place = tokens.first + min(t, tokens.count - 1u);
    return ${"plan[place]" if EXPERTS == "grouped" else "place"};
}

// The row of x.
fn source(tokens: Tokens, t: u32) -> u32 {
    return slot(tokens, t)${" / params.choices" if EXPERTS else ""};
}

// Where a row of a matrix of `rows` is among the weights. Those past the end repeat the last one.
fn stored_row(row: u32, rows: u32) -> u32 {
    return ${"(expert - params.first_expert) * rows + " if EXPERTS else ""}min(row, rows - 1u);
}
