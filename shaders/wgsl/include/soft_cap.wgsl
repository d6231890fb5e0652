// For scores of the type SCORES. Metal's tanh of a large number is NaN.
#takes SCORES
fn capped(scores: ${SCORES}) -> ${SCORES} {
#if CAPPED
    return params.soft_cap * tanh(clamp(scores / params.soft_cap, ${SCORES}(-15.0), ${SCORES}(15.0)));
#else
    return scores;
#endif
}
