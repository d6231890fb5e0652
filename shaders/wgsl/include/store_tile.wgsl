// Stores a thread's sums for token `t` of its tile: those of four rows that lie LANES apart.
fn store(tokens: Tokens, t: u32, ${"batch: u32, " * BATCHED}split: u32, row: u32, sums: vec4<f32>) {
    if t >= tokens.count { return; }
    let token = (${"batch * params.tokens + " * BATCHED}slot(tokens, t)) * params.splits + split;
#for r in range(4)
    if row + ${LANES * r}u < params.w_rows { w_store(token, row + ${LANES * r}u, sums[${r}]); }
#endfor
}
