// Matrices in any of FORMATS, each of which a file in formats/ decodes.
#takes FORMATS
#include "include/unit.cu"
#include "include/float_format.cu"
#from trueno.quant.described import DESCRIBED
#for FORMAT in sorted(set(FORMATS))
#if FORMAT in DESCRIBED
#include "formats/described.cu" FORMAT
#else
#include "formats/${FORMAT}.cu"
#endif
#endfor

enum Access {
    CACHED,     // other blocks will want the same weights
    STREAMED,   // read once, so evicted first: activations and the KV cache stay in L2
    PREFETCHED  // only brought to L2, and read as zeros
};

template <Access ACCESS>
struct GlobalReader {
    template <class Item>
    __device__ Item item(const Item* at) const {
        if (ACCESS == PREFETCHED) prefetch_to_l2(at);
        return ACCESS == PREFETCHED ? Item{} : ACCESS == STREAMED ? __ldcs(at) : __ldg(at);
    }
    __device__ uint4 header(const uint4* at) const { return item(at); }
};

// What a format's `load` is given. Each method takes item `index` of a plane that follows planes of
// `before` bytes per 32 weights. A signed index cannot wrap, so the compiler folds constant steps
// into the instruction.
template <class Reader>
struct Planes {
    const char* data;
    u32 groups;
    Reader reader;

    template <class Item>
    __device__ const Item* at(u32 before, int index) const { return reinterpret_cast<const Item*>(data + size_t(groups) * before) + index; }

    __device__ uint4 quad(u32 before, int index) { return reader.item(at<uint4>(before, index)); }
    __device__ uint2 pair(u32 before, int index) { return reader.item(at<uint2>(before, index)); }
    __device__ u32 word(u32 before, int index) { return reader.item(at<u32>(before, index)); }
    __device__ unsigned short half(u32 before, int index) { return reader.item(at<unsigned short>(before, index)); }
    __device__ unsigned char byte(u32 before, int index) { return reader.item(at<unsigned char>(before, index)); }

    // The 16 bytes that the eight units of a block share.
    __device__ uint4 header(u32 before, int unit) { return reader.header(at<uint4>(before, unit >> 3)); }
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

    template <class Reader>
    __device__ Planes<Reader> planes(Reader reader) const { return {static_cast<const char*>(data), plane_groups, reader}; }

    template <Access ACCESS = CACHED>
    __device__ Packed load(int unit) const { return Format::load(planes(GlobalReader<ACCESS>{}), unit); }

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
