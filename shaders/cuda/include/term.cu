// An operand of an epilogue. It repeats after `period` tokens, and has `width` values for each: one
// for each column, or one for all.
struct Term {
    const float* values;
    u32 period, width;

    __device__ const float* of_token(u32 token) const { return values + token % period * width; }
    __device__ float operator()(u32 token, u32 column) const { return of_token(token)[min(column, width - 1)]; }
};
