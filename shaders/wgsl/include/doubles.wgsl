// Mesa's own `round` of an f64 leaves it as it is. A tie goes to the even number.
fn round_double(x: f64) -> f64 {
    let below = floor(x);
    let rest = x - below;
    let is_odd = floor(below * 0.5lf) * 2.0lf != below;
    return select(below, ceil(x), rest > 0.5lf || (rest == 0.5lf && is_odd));
}
