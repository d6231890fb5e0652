// The pipeline before sm_80, which has no `cp.async`. The next step's operands are loaded into
// registers while the warps multiply. It has the same methods as the one in ring.cu.
struct Pipeline {
    using Stages = TokenLines;

    TokenLines& x;
    const Source& source;
    int end_step;
    Packed weights[WEIGHT_LINES];
    Int8Group tokens[TOKEN_LINES];

    __device__ Pipeline(Stages& stages, const Source& source, Piece piece) : x(stages), source(source), end_step(piece.end_step) {
        load(piece.first_step);
    }

    // A thread may read back only its own groups before the next barrier.
    __device__ const TokenLines& arrive() const {
        __syncthreads();  // Some warps may still be multiplying the step before.
        if (!source.fetches_tokens()) return x;
        const int depth = source.depth();
        #pragma unroll
        for (int i = 0; i < TOKEN_LINES; i++) {
            Line& line = x.lines[source.line(i)];
            line.halves[depth][0] = tokens[i].low;
            line.halves[depth][1] = tokens[i].high;
            if (IS_INT8) of_group(line.scales, depth) = tokens[i].scale;
            if (HAS_OFFSETS) of_group(x.sums[source.line(i)], depth) = tokens[i].sum;
        }
        return x;
    }

    __device__ Packed packed(int i, int) const { return weights[i]; }

    __device__ void fetch_ahead(int step) {
        if (step + 1 < end_step) load(step + 1);
    }

    __device__ void load(int step) {
        #pragma unroll
        for (int i = 0; i < WEIGHT_LINES; i++) weights[i] = source.read_weights(GlobalReader<CACHED>{}, i, step);
        #pragma unroll
        for (int i = 0; i < TOKEN_LINES; i++) {
            tokens[i] = {};
            if (source.fetches_tokens() && source.has_group(step)) {
                const float2 pair = IS_INT8 ? *source.x_scale_and_sum(i, step) : float2{};
                tokens[i] = {*source.x_half(i, step, 0), *source.x_half(i, step, 1), pair.x, pair.y};
            }
        }
    }
};
