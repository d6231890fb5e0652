// A group of 32 activations as int8: value = scale * int8. `sum` is the sum of those values.
// In memory, a token's low halves precede its high halves, so adjacent groups are adjacent.
struct Int8Group { low: vec4<u32>, high: vec4<u32>, scale: f32, sum: f32 }

fn byte_sum(words: vec4<u32>) -> i32 {
    var sum = 0;
    #pragma unroll
    for (var i = 0u; i < 4u; i++) { sum += dot4I8Packed(words[i], 0x01010101u); }
    return sum;
}
