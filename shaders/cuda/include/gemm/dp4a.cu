// A step without tensor cores. Both operands stay in shared memory.
struct Multiplier {
    Place place;

    __device__ __forceinline__ void add_products(const WeightTile& w, const TokenLines& x, u32 token_count, Sums& sums) const {
        #pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (lacks_chunk(chunk, token_count)) break;
            #pragma unroll 1
            for (int group = 0; group < DEPTH; group++) add_group(w, x, chunk, group, sums.chunks[chunk]);
        }
    }

    __device__ __forceinline__ void add_group(const WeightTile& w, const TokenLines& x, int chunk, int group, ChunkSums& sums) const {
        Int8Group tokens[LANE_TOKENS];
        #pragma unroll
        for (int t = 0; t < LANE_TOKENS; t++) {
            const Line& line = x.lines[place.token(chunk, t)];
            tokens[t] = {line.halves[group][0], line.halves[group][1], of_group(line.scales, group)};
        }
        #pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const Line& line = w.lines[place.line(r)];
            const float high_scale = HAS_HALVES ? of_group(w.high_scales[place.line(r)], group) : 0;
            const Unit unit{line.halves[group][0], line.halves[group][1], {of_group(line.scales, group), high_scale}};
            #pragma unroll
            for (int t = 0; t < LANE_TOKENS; t++) sums.at(r, t) = dot<WithoutOffsets>(unit, tokens[t], sums.at(r, t));
        }
    }

    // offsets.cu adds those.
    struct WithoutOffsets { static constexpr bool HALVES = HAS_HALVES, OFFSET = false; };
};
