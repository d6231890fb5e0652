// Matrices in any of FORMATS, each of which a file in formats/ decodes.
#takes FORMATS
#include "include/unit.cu"
#include "include/float_format.cu"
#for FORMAT in sorted(set(FORMATS))
#include "formats/${FORMAT}.cu"
#endfor

enum Access {
    CACHED,     // other blocks will want the same weights
    STREAMED,   // read once, so evicted first: activations and the KV cache stay in L2
    PREFETCHED  // only brought to L2, and read as zeros
};

// Item `index` of a plane that follows planes of `before` bytes per 32 weights. A signed index
// cannot wrap, so the compiler folds constant steps into the instruction.
template <Access ACCESS>
struct Planes {
    const char* data;
    u32 groups;

    template <class Item>
    __device__ Item item(u32 before, int index) const {
        const Item* at = reinterpret_cast<const Item*>(data + size_t(groups) * before) + index;
        if (ACCESS == PREFETCHED) prefetch_to_l2(at);
        return ACCESS == PREFETCHED ? Item{} : ACCESS == STREAMED ? __ldcs(at) : __ldg(at);
    }
    __device__ uint4 quad(u32 before, int index) const { return item<uint4>(before, index); }
    __device__ uint2 pair(u32 before, int index) const { return item<uint2>(before, index); }
    __device__ u32 word(u32 before, int index) const { return item<u32>(before, index); }
    __device__ unsigned short half(u32 before, int index) const { return item<unsigned short>(before, index); }
    __device__ unsigned char byte(u32 before, int index) const { return item<unsigned char>(before, index); }
};

template <class Format>
struct Weights {
    using Packed = typename Format::Packed;
    static constexpr u32 UNIT = 4 * Format::QUADS;

    const void* data;
    u32 plane_groups, rows;
    // In a stack of experts, where the chosen one begins.
    u32 first_row = 0;

    // Rows past the end repeat the last one.
    __device__ u32 stored_row(u32 row) const { return first_row + min(row, rows - 1); }

    template <Access ACCESS = CACHED>
    __device__ Packed load(int unit) const {
        return Format::load(Planes<ACCESS>{static_cast<const char*>(data), plane_groups}, unit);
    }

    // The unit that holds the quad at `column`, for `floats`. Unless rows are WHOLE_UNITS, which
    // only float formats can fail to be, it is gathered from there on, with zeros past the row.
    template <bool WHOLE_UNITS>
    __device__ Packed load_at(u32 row, u32 column, u32 columns) const {
        if constexpr (WHOLE_UNITS) {
            return load(row * (columns / UNIT) + column / UNIT);
        } else {
            using Stored = typename Format::Stored;
            const Stored* at = static_cast<const Stored*>(data) + row * columns + column;
            u32 items[4];
            #pragma unroll
            for (u32 i = 0; i < 4; i++) items[i] = column + i < columns ? at[i] : 0;
            if (sizeof(Stored) == 4) return {items[0], items[1], items[2], items[3]};
            return {items[0] | items[1] << 16, items[2] | items[3] << 16};
        }
    }

    template <bool WHOLE_UNITS>
    __device__ static float4 floats(const Packed& packed, u32 column) {
        return Format::floats(packed, column / UNIT, WHOLE_UNITS ? column % UNIT / 4 : 0);
    }
};
