// Rows of floats, four values (a quad) at a time. `left` is how many values remain in the row;
// those past it read as `padding` and are not written.
// If ALIGNED, rows are whole quads and each access is one 16-byte instruction.
#takes ALIGNED
constexpr bool ALIGNED = ${int(ALIGNED)};

__device__ float4 load_quad(const float* at, u32 left, float padding = 0) {
    if (ALIGNED) return *reinterpret_cast<const float4*>(at);
    return {at[0], left > 1 ? at[1] : padding, left > 2 ? at[2] : padding, left > 3 ? at[3] : padding};
}

__device__ void store_quad(float* at, u32 left, float4 quad) {
    if (ALIGNED) {
        *reinterpret_cast<float4*>(at) = quad;
        return;
    }
    #pragma unroll
    for (u32 i = 0; i < 4; i++) {
        if (i < left) at[i] = element(quad, i);
    }
}
