// A step's operands in shared memory, and the sums in registers.
using Format = ${FORMAT.upper()};
constexpr int ROWS = ${ROWS}, TOKENS = ${TOKENS};
constexpr int DEPTH = 4;  // groups in a step

// Tokens come in chunks, so that a tile with few skips the chunks that it lacks.
constexpr int CHUNK_TOKENS = 32, CHUNKS = TOKENS / CHUNK_TOKENS;

// A warp has 32 rows, by one half of the tokens of each chunk. A lane has 4 by 4 of those.
constexpr int WARP_ROWS = 32, WARP_TOKENS = 16, LANE_ROWS = 4, LANE_TOKENS = 4;
static_assert(THREADS == 2 * ROWS, "two warps share each 32 rows");

// A step of one row or token. A group is in two halves of 16 bytes, and a float4 has a value for
// each group. The scales also make a line 16 bytes longer than the banks are wide, so that
// `ldmatrix` reads eight lines in one pass.
struct Line {
    uint4 halves[DEPTH][2];
    float4 scales;
};

struct TokenLines {
    Line lines[TOKENS];
    float4 sums[TOKENS];
};

// A weight is scale * int8 - offset. Some formats have a scale and an offset for each half.
struct WeightTile {
    Line lines[ROWS];
    float4 high_scales[ROWS];
    // What to add for each unit of a group's sum of activations, and of its low half's sum.
    float4 per_sum[ROWS], per_low_sum[ROWS];
    float4 low_sums[TOKENS];
};

__device__ float& of_group(float4& values, int group) { return reinterpret_cast<float*>(&values)[group]; }
__device__ float of_group(const float4& values, int group) { return reinterpret_cast<const float*>(&values)[group]; }

// Tensor cores give a lane every eighth line. The rows are shuffled so that those are four adjacent
// rows, whose results it can store at once.
__device__ int row_in_line(int line) { return line / WARP_ROWS * WARP_ROWS + line % 8 * LANE_ROWS + line % WARP_ROWS / 8; }

// Hides where a value comes from. It then stays in a register, where the compiler would rather
// compute it again at each step.
__device__ int kept(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Where this lane's results and operands lie in the tile. The indices are signed: one that cannot
// wrap lets the compiler fold its constant part into the instruction.
struct Place {
    int lane = threadIdx.x % WARP;
    int warp_line = threadIdx.x / WARP % (ROWS / WARP_ROWS) * WARP_ROWS;
    int warp_token = threadIdx.x / WARP / (ROWS / WARP_ROWS) * WARP_TOKENS;
    int first_line = kept(warp_line + lane / 4), first_token = kept(warp_token + lane % 4 * 2);

    __device__ int line(int r) const { return first_line + 8 * r; }
    __device__ int token(int chunk, int t) const { return first_token + (chunk * CHUNK_TOKENS + t / 2 * 8 + t % 2); }
    __device__ int first_row() const { return row_in_line(first_line); }
};

// The 16 bytes that this lane names to `ldmatrix`, to load a group of 16 lines.
struct FragmentRow {
    int offset;

    __device__ FragmentRow(int line, int half) : offset(kept(line * sizeof(Line) + half * sizeof(uint4))) {}

    // For the 16 lines from `lines` on.
    __device__ const uint4* in(const Line* lines, int group) const {
        return reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(lines->halves[group]) + offset);
    }
};

// A tensor core's A has the low halves of all 16 lines first, and its B both halves of eight tokens.
__device__ FragmentRow weights_fragment(Place place) { return {place.warp_line + place.lane % 16, place.lane / 16}; }
__device__ FragmentRow tokens_fragment(Place place) { return {place.warp_token + place.lane / 16 * 8 + place.lane % 8, place.lane / 8 % 2}; }

// A lane's sums for a chunk, as the results of tensor-core products: m counts 16 lines, n 8 tokens.
struct ChunkSums {
    float products[2][2][4];

    __device__ float& at(int r, int t) { return products[r / 2][t / 2][r % 2 * 2 + t % 2]; }
    __device__ float4 rows_of(int t) { return {at(0, t), at(1, t), at(2, t), at(3, t)}; }
};

struct Sums {
    ChunkSums chunks[CHUNKS];

    // For a loop that is not unrolled, since a variable index would move the sums out of registers.
    __device__ void drop_first_chunk() {
        #pragma unroll
        for (int chunk = 1; chunk < CHUNKS; chunk++) chunks[chunk - 1] = chunks[chunk];
    }
};

__device__ bool lacks_chunk(int chunk, u32 token_count) { return chunk > 0 && chunk * CHUNK_TOKENS >= token_count; }
