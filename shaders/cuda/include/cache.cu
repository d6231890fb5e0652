// The paged KV cache, of type CACHE, in octets: [kv head][page], and in a page
//   keys    [octet][slot]   threads that score adjacent keys read adjacent octets
//   values  [slot][octet]   threads that sum adjacent octets of one value do
//   steps   [block][slot]   q8_0 only: a word has the f16 steps of 32 values of a key and a value
// A LATENT cache has no values of its own: they are the last octets of the keys.
// A page has 16 slots. Row `sequence` of `pages` lists a sequence's pages.
// An octet is `Stored` in memory, and `Loaded` in registers, where it has its block's step.
// Each kv head serves `sharing` heads of q. A launch covers the kv heads of one buffer of the cache.
#takes STORES
#set QUANTIZED = CACHE == "q8_0"
#include "include/f16.cu"

constexpr u32 PAGE = 16, STEPS_START = PAGE * ${"OCTETS" if LATENT else "(OCTETS + VALUE_OCTETS)"};
constexpr u32 PAGE_SIZE = STEPS_START + ${2 if QUANTIZED else 0} * OCTETS;

#if QUANTIZED
using Stored = uint2;
struct Loaded { Stored bytes; u32 step; };

// A byte in the last bits of 2^23 is an integer as a float, with no `cvt`, which is slow.
__device__ float4 from_bytes(u32 word) {
    const auto biased = [=](u32 i) { return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + i)); };
    return float4{biased(0), biased(1), biased(2), biased(3)} - (0x1p23f + 128);
}

__device__ u32 to_bytes(float4 quad) {
    const auto byte = [](float x) { return u32(__float2int_rn(x)) & 0xff; };
    return byte(quad.x) | byte(quad.y) << 8 | byte(quad.z) << 16 | byte(quad.w) << 24;
}

__device__ Octet widened(Loaded octet) {
    return Octet{from_bytes(octet.bytes.x), from_bytes(octet.bytes.y)} * f16_pair(octet.step).x;
}

// `peak` is the largest magnitude of the octet's block.
__device__ Loaded narrowed(Octet octet, float peak) {
    const Octet scaled = octet * __fdividef(127, fmaxf(peak, 1e-30f));
    return {{to_bytes(scaled.low), to_bytes(scaled.high)}, to_f16(peak * (1.0f / 127))};
}
#elif CACHE == "f16"
using Stored = uint4;
using Loaded = Stored;

__device__ Octet widened(uint4 words) { return {f16_quad(words.x, words.y), f16_quad(words.z, words.w)}; }
#else
using Stored = Octet;
using Loaded = Stored;

__device__ Loaded narrowed(Octet octet, float) { return octet; }
#endif
#if CACHE != "f32"

__device__ uint4 as_f16(Octet o) {
    return {to_f16_pair(o.low.x, o.low.y), to_f16_pair(o.low.z, o.low.w),
            to_f16_pair(o.high.x, o.high.y), to_f16_pair(o.high.z, o.high.w)};
}
#endif
#if CACHE == "f16"

__device__ Loaded narrowed(Octet octet, float) { return as_f16(octet); }
#endif

#set CONST = "" if STORES else "const "
// One kv head's part of a page. If the page is out of range, it points into page 0 instead.
struct Page {
    ${CONST}Stored* octets;
    bool valid;

    __device__ auto& stored_key(u32 slot, u32 octet) const { return octets[octet * PAGE + slot]; }
#if QUANTIZED
    __device__ auto& steps(u32 slot, u32 octet) const {
        return reinterpret_cast<${CONST}u32*>(octets + STEPS_START)[octet / 4 * PAGE + slot];
    }
    __device__ Loaded key(u32 slot, u32 octet) const { return {stored_key(slot, octet), steps(slot, octet)}; }
#else
    __device__ Loaded key(u32 slot, u32 octet) const { return stored_key(slot, octet); }
#endif
#if LATENT
    __device__ auto& stored_value(u32 slot, u32 octet) const { return stored_key(slot, octet + (OCTETS - VALUE_OCTETS)); }
    __device__ Loaded value(u32 slot, u32 octet) const { return key(slot, octet + (OCTETS - VALUE_OCTETS)); }
#else
    __device__ auto& stored_value(u32 slot, u32 octet) const { return octets[PAGE * OCTETS + slot * VALUE_OCTETS + octet]; }
#if QUANTIZED
    __device__ Loaded value(u32 slot, u32 octet) const { return {stored_value(slot, octet), steps(slot, octet) >> 16}; }
#else
    __device__ Loaded value(u32 slot, u32 octet) const { return stored_value(slot, octet); }
#endif
#endif
};

struct Cache {
    ${CONST}Stored* octets;
    const int *positions, *pages;
    int2* fault;
    u32 first_kv_head, table_pages, pool_pages, position_check, page_check, place_size;

    // A row has a place of `place_size` values: its position, and perhaps the first and the last key
    // of its span and then three angles. Where it has only the position, that stands for all of them.
    __device__ u32 place_column(u32 row, u32 column) const { return positions[row * place_size + min(column, place_size - 1)]; }
    __device__ uint3 angles_of(u32 row) const { return {place_column(row, 3), place_column(row, 4), place_column(row, 5)}; }

    // A row's position, or -1 for padding and for a position that is out of range.
    __device__ int position_of(u32 row) const {
        const int position = positions[row * place_size];
        const bool valid = u32(position) < table_pages * PAGE;
        if (!valid && position != -1) report(fault, position_check, position);
        return valid ? position : -1;
    }

    __device__ int page_number(u32 sequence, u32 position) const { return pages[sequence * table_pages + position / PAGE]; }

    __device__ Page page_at(int page, u32 kv_head) const {
        const bool valid = u32(page) < pool_pages;
        if (!valid) report(fault, page_check, page);
        return {octets + ((kv_head - first_kv_head) * pool_pages + (valid ? page : 0)) * PAGE_SIZE, valid};
    }

    __device__ Page page_of(u32 sequence, u32 position, u32 kv_head) const { return page_at(page_number(sequence, position), kv_head); }
};

#buffer ${CONST}Stored* cache
#buffer const int* positions
#buffer const int* pages
#buffer int2* fault
#define THE_CACHE Cache{cache, positions, pages, fault, first_kv_head, table_pages, pool_pages, position_check, page_check, place_size}
