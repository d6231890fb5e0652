// The tokens of a workgroup's tile, of which there are at most TILE_TOKENS.
//
// With EXPERTS, the weights are a stack of matrices, and a tile's tokens all chose the same one.
// A result then has a slot for each of a token's choices. If EXPERTS is "grouped", `plan` is from
// group_experts.wgsl. If it is "each", `plan` is the ids, and a tile is one choice.
struct Tokens { first: u32, count: u32 }

const HAS_EXPERTS = ${"true" if EXPERTS else "false"};

#if EXPERTS
var<storage, read> plan: array<u32>;
var<private> expert: u32;

// There are none if the tile is spare, or if another piece of the weights holds its expert.
fn tokens_of(tile: u32) -> Tokens {
#if EXPERTS == "grouped"
    let chosen = plan[3u * tile];
    let tokens = Tokens(plan[3u * tile + 1u], plan[3u * tile + 2u]);
#else
    let chosen = plan[tile];
    let tokens = Tokens(tile, 1u);
#endif
    expert = chosen;
    let is_here = chosen - params.first_expert < params.experts;
    return Tokens(tokens.first, select(0u, tokens.count, is_here));
}

fn source(tokens: Tokens, t: u32) -> u32 { return slot(tokens, t) / params.choices; }
fn first_stored_row(rows: u32) -> u32 { return (expert - params.first_expert) * rows; }
#else
fn tokens_of(tile: u32) -> Tokens {
    return Tokens(tile * TILE_TOKENS, min(TILE_TOKENS, params.tokens - tile * TILE_TOKENS));
}

fn source(tokens: Tokens, t: u32) -> u32 { return slot(tokens, t); }
fn first_stored_row(rows: u32) -> u32 { return 0u; }
#endif

// Token t's row of the result, as `source` gives its row of x. Tokens past the end repeat the last
// one, and must not be stored.
fn slot(tokens: Tokens, t: u32) -> u32 {
    let place = tokens.first + min(t, tokens.count - 1u);
    return ${"plan[place]" if EXPERTS == "grouped" else "place"};
}

// Where a row of a matrix of `rows` is among the weights. Those past the end repeat the last one.
fn stored_row(row: u32, rows: u32) -> u32 { return first_stored_row(rows) + min(row, rows - 1u); }
