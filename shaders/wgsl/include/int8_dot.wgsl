// A group of each of ROWS rows of the matrix W, times one group of activations.
#takes W
fn ${W}_dot(w: array<Unit, ROWS>, x: Int8Group) -> array<f32, ROWS> {
    // The rows take turns at each word, so that their sums do not wait for each other.
    var low: array<i32, ROWS>;
    var high: array<i32, ROWS>;
    #pragma unroll
    for (var i = 0u; i < 4u * ROWS; i++) { low[i % ROWS] += dot4I8Packed(w[i % ROWS].low[i / ROWS], x.low[i / ROWS]); }
    #pragma unroll
    for (var i = 0u; i < 4u * ROWS; i++) { high[i % ROWS] += dot4I8Packed(w[i % ROWS].high[i / ROWS], x.high[i / ROWS]); }

    let low_sum = x.scale * f32(byte_sum(x.low));
    var products: array<f32, ROWS>;
    #pragma unroll
    for (var r = 0u; r < ROWS; r++) { products[r] = ${W}_scaled(w[r], x, vec2(low[r], high[r]), low_sum); }
    return products;
}

// From the integer products of the two halves. `low_sum` is the low half's part of `x.sum`.
fn ${W}_scaled(w: Unit, x: Int8Group, products: vec2<i32>, low_sum: f32) -> f32 {
    var result: f32;
    if ${W}_HALVES {
        result = x.scale * dot(w.scale, vec2<f32>(products));
        if ${W}_OFFSET { result -= dot(w.offset, vec2(low_sum, x.sum - low_sum)); }
    } else {
        result = x.scale * w.scale.x * f32(products.x + products.y);
        if ${W}_OFFSET { result -= w.offset.x * x.sum; }
    }
    return result;
}
