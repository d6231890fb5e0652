// Metal and FXC assume that no value is infinite or NaN, and delete what they can prove handles
// one. These pass a float's bits through a zero that `main` sets, and that no compiler can see.
var<private> unknown_zero: u32;

fn bits_of(x: f32) -> u32 {
    return bitcast<u32>(x) ^ unknown_zero;
}

fn from_bits(word: u32) -> f32 {
    return bitcast<f32>(word ^ unknown_zero);
}
