__device__ float capped(float score, float soft_cap) {
    return ${"soft_cap * tanhf(__fdividef(score, soft_cap))" if CAPPED else "score"};
}
