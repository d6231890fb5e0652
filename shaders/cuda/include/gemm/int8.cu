// A step on int8 tensor cores. Each group has its own scales, so every integer product is scaled
// and added to a float by itself. That, and not the tensor cores, takes most of the instructions.
#include "include/mma_f16.cu" ARCHITECTURE
#include "include/mma_int8.cu" ARCHITECTURE

// As load_fragments, for two blocks of 8 lines.
__device__ uint2 load_two_fragments(const uint4* row) {
    uint2 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y) : "r"(u32(__cvta_generic_to_shared(row))) : "memory");
    return words;
}

// One product covers the columns that share a scale: a whole group, or else one of its halves.
struct WholeGroups {
    using Fragment = uint4;
    FragmentRow weights, tokens;

    __device__ WholeGroups(Place place) : weights(weights_fragment(place)), tokens(tokens_fragment(place)) {}
    __device__ static Fragment load(const uint4* row) { return load_fragments(row); }
    __device__ static uint2 eight_tokens(Fragment b, int n) { return n == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w}; }
};

struct HalfGroups {
    using Fragment = uint2;
    FragmentRow weights, tokens;

    __device__ HalfGroups(Place place) : weights(place.warp_line + place.lane % 16, 0), tokens(place.warp_token + place.lane % 16, 0) {}
    __device__ static Fragment load(const uint4* row) { return load_two_fragments(row); }
    __device__ static u32 eight_tokens(Fragment b, int n) { return n == 0 ? b.x : b.y; }
};

template <bool HALVES> struct ColumnsFor { using Type = WholeGroups; };
template <> struct ColumnsFor<true> { using Type = HalfGroups; };

struct Multiplier {
    using Columns = ColumnsFor<HAS_HALVES>::Type;

    Place place;
    Columns columns{place};
    // Products start from these, and so come out as the bits of the floats MAGIC + product. All
    // four are MAGIC_BITS, since a grid has one axis. If the compiler knew that, it would set four
    // registers anew for each product.
    int4 magic = make_int4(kept(MAGIC_BITS + blockIdx.y), kept(MAGIC_BITS + blockIdx.z), kept(MAGIC_BITS * gridDim.y), kept(MAGIC_BITS * gridDim.z));

    // The warp's rows, which stay in registers for all its tokens.
    struct Rows {
        Columns::Fragment fragments[DEPTH][2];
        float4 scales[LANE_ROWS];
    };

    __device__ __forceinline__ void add_products(const WeightTile& w, const TokenLines& x, u32 token_count, Sums& sums) const {
        // Halves take turns, since the registers hold only one's scales.
        #pragma unroll 1
        for (int half = 0; half < (HAS_HALVES ? 2 : 1); half++) {
            const Rows rows = load_rows(w, half);
            #pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                if (lacks_chunk(chunk, token_count)) break;
                add_chunk(rows, x, chunk, half, sums.chunks[chunk]);
            }
        }
    }

    __device__ __forceinline__ Rows load_rows(const WeightTile& w, int half) const {
        Rows rows;
        #pragma unroll
        for (int group = 0; group < DEPTH; group++) {
            #pragma unroll
            for (int m = 0; m < 2; m++) rows.fragments[group][m] = columns.load(columns.weights.in(w.lines + 16 * m, group) + half);
        }
        #pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) rows.scales[r] = half ? w.high_scales[place.line(r)] : w.lines[place.line(r)].scales;
        return rows;
    }

    __device__ __forceinline__ void add_chunk(const Rows& rows, const TokenLines& x, int chunk, int half, ChunkSums& sums) const {
        float4 x_scales[LANE_TOKENS];
        #pragma unroll
        for (int t = 0; t < LANE_TOKENS; t++) x_scales[t] = x.lines[place.token(chunk, t)].scales;
        #pragma unroll
        for (int group = 0; group < DEPTH; group++) {
            const Columns::Fragment b = columns.load(columns.tokens.in(x.lines + chunk * CHUNK_TOKENS, group) + half);
            #pragma unroll
            for (int block = 0; block < 4; block++) {
                const int m = block % 2, n = block / 2;
                const int4 products = mma_int8(rows.fragments[group][m], Columns::eight_tokens(b, n), magic);
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int r = 2 * m + i / 2, t = 2 * n + i % 2;
                    const float value = scaled(element(products, i), element(rows.scales[r], group));
                    sums.at(r, t) = fmaf(value, element(x_scales[t], group), sums.at(r, t));
                }
            }
        }
    }

    // A scale has at most 22 significant bits and MAGIC has 2, so their product is exact, and one
    // instruction both converts the integer and scales it.
    __device__ static float scaled(int magic_plus_product, float scale) {
        return fmaf(__int_as_float(magic_plus_product), scale, -MAGIC * scale);
    }
};
