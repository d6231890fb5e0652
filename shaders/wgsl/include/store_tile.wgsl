// Stores a thread's sums for token `t` of its tile: those of four rows that lie LANES apart.
fn store(tokens: Tokens, t: u32, batch: u32, split: u32, row: u32, sums: vec4<f32>) {
    if t >= tokens.count { return; }
    let token = (batch * params.tokens + slot(tokens, t)) * params.splits + split;
    #pragma unroll
    for (var r = 0u; r < 4u; r++) {
        if row + r * LANES < params.w_rows { w_store(token, row + r * LANES, sums[r], 0.0); }
    }
}
