// x @ W.T for up to eight TOKENS in one pass over the weights, which is what bounds decoding.
//
// A team of LANES adjacent threads, at most a warp, owns ROWS rows. Its lanes take adjacent units,
// so their 16-byte loads coalesce, and each issues several loads before it uses the first. Each
// activation that a thread loads serves all its rows, and each unit of weights serves all tokens.
// A block's teams make a tile, in which neighbouring teams have neighbouring rows.
// With fewer than TOKENS, it stops after two or four.
//
// MATRICES that read the same x share the launch: their tiles follow each other, or, if GATED,
// each team computes both, and the second's epilogue takes the first's value.
//
// ACTIVATIONS is "int8" (from quantize.cu), "inline" (each block normalizes and quantizes x into
// shared memory while its first weights are on their way, which saves a launch) or "f32".
// A gate has no tiles of its own.
#set TILED = [W for W, _, EPILOGUE in MATRICES if EPILOGUE.stores]
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/weights.cu" [form for _, form, _ in MATRICES]
#include "include/tokens.cu" TILE_TOKENS=TOKENS
#include "include/term.cu"
#for W, _, EPILOGUE in MATRICES
#include "include/epilogue.cu" W, EPILOGUE
#endfor
#include "include/prepare.cu"
#include "include/int8_dot.cu"

constexpr u32 COLUMNS = ${COLUMNS}, TOKENS = ${TOKENS}, LANES = ${LANES}, ROWS = ${ROWS};
constexpr u32 TEAMS = THREADS / LANES;
constexpr u32 GROUPS = COLUMNS / 32;
// A block that has work to do on x first spreads that over several tiles. Any other has one.
#set PREPARES = ACTIVATIONS == "inline" or NORM
constexpr bool PREPARES = ${int(PREPARES)};

// Memory stays busy with 64 KB in flight on each SM: 512 threads, with 128 registers and eight
// 16-byte loads each. More tokens need those registers, and prefetch as many loads to L2 instead.
constexpr u32 LOADS = 8 / TOKENS;
constexpr u32 RESIDENT_BLOCKS = ${"512 / THREADS" if TOKENS <= 2 and ACTIVATIONS != "f32" else "1"};

// A team's sums, by token and then by row, padded so that they can be halved repeatedly.
constexpr u32 SUMS = power_of_two_from(TOKENS * ROWS);
constexpr u32 OWNED = ceil_div(SUMS, LANES);
using Sums = float[SUMS];

// Adds the sums up across a team. At each step a lane gives half of its sums away, so 32 sums
// take 31 shuffles and not 160. A lane ends with OWNED totals, from number lane * SUMS / LANES on.
template <u32 COUNT = SUMS, u32 DISTANCE = LANES / 2>
__device__ void across_team(Sums& sums) {
    if constexpr (COUNT == 1) {
        sums[0] = across_lanes<Sum, 2 * DISTANCE>(sums[0]);
    } else if constexpr (DISTANCE > 0) {
        const bool upper = threadIdx.x & DISTANCE;
        #pragma unroll
        for (u32 i = 0; i < COUNT / 2; i++) {
            const float low = sums[i], high = sums[i + COUNT / 2];
            sums[i] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, DISTANCE);
        }
        across_team<COUNT / 2, DISTANCE / 2>(sums);
    }
}

// A thread's walk along its rows, DEPTH units of each at a time.
template <class Format>
struct Walk {
    using Packed = typename Format::Packed;
    static constexpr u32 UNITS = COLUMNS / Weights<Format>::UNIT;
    static constexpr u32 STEPS = ceil_div(UNITS, LANES);
    static constexpr u32 DEPTH = batch_size(STEPS, ceil_div(LOADS, ROWS));
    static constexpr u32 ROUNDS = ceil_div(STEPS, DEPTH);

    Weights<Format> weights;
    u32 first_row;

    __device__ static u32 unit(u32 round, u32 depth) { return (round * DEPTH + depth) * LANES + threadIdx.x % LANES; }
    __device__ static bool exists(u32 round, u32 depth) {
        return ((ROUNDS - 1) * DEPTH + depth + 1) * LANES <= UNITS || unit(round, depth) < UNITS;
    }

    // Rows past the end repeat the last one, and are never stored.
    template <Access ACCESS>
    __device__ void load(u32 round, Packed (&packed)[DEPTH][ROWS]) const {
        #pragma unroll
        for (int depth = 0; depth < DEPTH; depth++) {
            #pragma unroll
            for (u32 r = 0; r < ROWS; r++) {
                const int first = weights.stored_row(first_row + r * TEAMS) * UNITS + unit(round, 0);
                if (exists(round, depth)) packed[depth][r] = weights.template load<ACCESS>(first + depth * int(LANES));
            }
        }
    }

    __device__ void prefetch(u32 round) const {
        Packed unused[DEPTH][ROWS];
        load<PREFETCHED>(round, unused);
    }
};

template <class Format>
__device__ Walk<Format> walk(Weights<Format> weights, u32 tile) {
    return {weights, tile * TEAMS * ROWS + threadIdx.x / LANES};
}

// The tokens of a block, and their activations.
struct Tokens {
    ${"FloatRows" if ACTIVATIONS == "f32" else "Int8Rows"} x;
    TokenTile tile;
    // Their rows in x.
    u32 sources[TOKENS];
    float norm_factors[TOKENS];

    __device__ bool stops_at(u32 t) const { return (t == 2 || t == 4) && tile.count <= t; }

    template <class Format>
    __device__ void multiply(const typename Format::Packed (&packed)[ROWS], u32 unit, Sums& sums) const {
#if ACTIVATIONS == "f32"
        #pragma unroll
        for (u32 quad = 0; quad < Format::QUADS; quad++) {
            float4 w[ROWS];
            #pragma unroll
            for (u32 r = 0; r < ROWS; r++) w[r] = Format::floats(packed[r], unit, quad);
            #pragma unroll
            for (u32 t = 0; t < TOKENS; t++) {
                if (stops_at(t)) break;
                const float4 values = x(sources[t], unit * Format::QUADS + quad);
                #pragma unroll
                for (u32 r = 0; r < ROWS; r++) sums[t * ROWS + r] += dot(w[r], values, 0);
            }
        }
#else
        Unit w[ROWS];
        #pragma unroll
        for (u32 r = 0; r < ROWS; r++) w[r] = Format::decode(packed[r], unit);
        #pragma unroll
        for (u32 t = 0; t < TOKENS; t++) {
            if (stops_at(t)) break;
            const Int8Group group = x(sources[t], unit);
            #pragma unroll
            for (u32 r = 0; r < ROWS; r++) sums[t * ROWS + r] = dot<Format>(w[r], group, sums[t * ROWS + r]);
        }
#endif
    }
};

// One matrix's products for a tile, and the terms of their epilogue.
template <class Format, class Output>
struct Products {
    Sums sums = {};
    typename Output::Terms terms[OWNED] = {};
    Walk<Format> rows;
    Output output;

    // Calls `visit(k, token, row)` for each total that this lane stores.
    template <class Visit>
    __device__ void for_owned(const Tokens& tokens, Visit visit) const {
        const u32 place = threadIdx.x % LANES * SUMS;
        #pragma unroll
        for (u32 k = 0; k < OWNED; k++) {
            const u32 index = place / LANES + k;
            const u32 t = index / ROWS, row = rows.first_row + index % ROWS * TEAMS;
            if (place % LANES == 0 && t < tokens.tile.count && row < rows.weights.rows) visit(k, tokens.tile.slot(t), row);
        }
    }

    __device__ __forceinline__ Products(Weights<Format> weights, Output output, const Tokens& tokens, u32 tile)
        : rows(walk(weights, tile)), output(output) {
        for_owned(tokens, [&](u32 k, u32 token, u32 row) { terms[k] = output.terms(token, row); });
        constexpr u32 AHEAD = TOKENS > 2 ? ceil_div(8, Walk<Format>::DEPTH * ROWS) : 0;
        #pragma unroll
        for (int round = 1; round < int(least(AHEAD, rows.ROUNDS)); round++) rows.prefetch(round);
        #pragma unroll 1
        for (u32 round = 0; round < rows.ROUNDS; round++) {
            typename Format::Packed packed[Walk<Format>::DEPTH][ROWS];
            rows.template load<STREAMED>(round, packed);
            if (AHEAD && round + AHEAD < rows.ROUNDS) rows.prefetch(round + AHEAD);
            #pragma unroll
            for (u32 depth = 0; depth < rows.DEPTH; depth++) {
                if (rows.exists(round, depth)) tokens.multiply<Format>(packed[depth], rows.unit(round, depth), sums);
            }
        }
        #pragma unroll
        for (u32 i = 0; i < TOKENS * ROWS; i++) sums[i] *= tokens.norm_factors[i / ROWS];
        across_team(sums);
    }

    __device__ float added(u32 k) const { return output.added(sums[k], terms[k]); }

    template <class... Gates>
    __device__ void store(const Tokens& tokens, const Gates&... gates) const {
        for_owned(tokens, [&](u32 k, u32 token, u32 row) { output.store(token, row, sums[k], terms[k], gates.added(k)...); });
    }
};

#if ACTIVATIONS == "int8"
#buffer const uint4* x_values
#buffer const float2* x_scales
#else
#buffer const float4* x
#endif
#for W, _, _ in MATRICES
#buffer const void* ${W}
#endfor

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) gemv(${parameters()}) {
    let_next_kernel_start();
#if EXPERTS
    wait_for_earlier_kernels();  // They choose the weights.
#endif
    // Blocks for different tokens of the same rows are neighbours, and share them in L2.
    const u32 passes = ${"token_tiles" if EXPERTS or TOKENS == 8 else "1"};
    const u32 first_tile = blockIdx.x / passes;
    const TokenTile tile = TOKENS_OF(blockIdx.x % passes);
    if (tile.count == 0) return;
#for W, FORMAT, EPILOGUE in MATRICES
    const auto ${W}_weights = WEIGHTS_OF(${W}, ${FORMAT.upper()});
    const auto ${W}_output = EPILOGUE_OF_${W};
#endfor

    // The first weights travel to L2 while the block waits for earlier kernels, and prepares x.
    if (STARTS_EARLY || PREPARES) {
#if GATED
        walk(w0_weights, first_tile).prefetch(0);
#endif
#for W in TILED
        if (first_tile >= ${W}_tiles_begin && first_tile < ${W}_tiles_end) walk(${W}_weights, first_tile - ${W}_tiles_begin).prefetch(0);
#endfor
    }
#if ACTIVATIONS != "int8"
    const FloatRows floats{x, gamma, COLUMNS / 4, eps};
    if (STARTS_EARLY && blockIdx.x == 0) floats.prefetch_gains();
#endif
    wait_for_earlier_kernels();

    Tokens mine;
    mine.tile = tile;
    #pragma unroll
    for (u32 t = 0; t < TOKENS; t++) mine.sources[t] = ${"t" if ACTIVATIONS == "inline" else "tile.source(t)"};

#if ACTIVATIONS == "int8"
    mine.x = {x_values, x_scales, GROUPS, GROUPS};
    for (float& factor : mine.norm_factors) factor = 1;
#elif ACTIVATIONS == "f32"
    mine.x = floats;
#for t in range(TOKENS)
    mine.norm_factors[${t}] = floats.norm_factor<${t}>(floats.squares(mine.sources[${t}]));
#endfor
#elif ACTIVATIONS == "inline"
    // A warp stores 64 bytes of low halves and 64 of high ones, which this puts in different banks.
    constexpr u32 HALF = (GROUPS + 3) / 8 * 8 + 4;
    constexpr u32 BATCH = batch_size(ceil_div(COLUMNS / 4, THREADS), NORM ? 6 : 12);
    constexpr bool OFFSETS = ${" || ".join(form.upper() + "::OFFSET" for _, form, _ in MATRICES)};
    __shared__ uint4 values[TOKENS][2 * HALF];
    __shared__ float2 scales[TOKENS][GROUPS];
    mine.x = {values[0], scales[0], GROUPS, HALF};
#for t in range(TOKENS)
    mine.norm_factors[${t}] = floats.norm_factor<${t}>(quantize_token<BATCH, OFFSETS>(floats, tile.source(${t}), values[${t}], scales[${t}], HALF));
#endfor
    if (!NORM) __syncthreads();  // The norm has a barrier of its own.
#endif

    #pragma unroll 1
    for (u32 rows = first_tile; rows < row_tiles; rows += row_groups) {
#if GATED
        const Products gates(w0_weights, w0_output, mine, rows);
        Products(w1_weights, w1_output, mine, rows).store(mine, gates);
#else
#for W in TILED
        if (rows >= ${W}_tiles_begin && rows < ${W}_tiles_end) Products(${W}_weights, ${W}_output, mine, rows - ${W}_tiles_begin).store(mine);
#endfor
#endif
        if (!PREPARES) break;
    }
}
