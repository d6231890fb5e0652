// Instructions that the lanes of a warp execute together. Each lane brings its operands to `meet`,
// and the last to arrive computes everyone's results.
#include <string.h>

#include "runtime.h"

namespace sim {
namespace {

void require_whole_warp(Thread *lanes, u32 members) {
    const Thread &first = lanes[__builtin_ctz(members)];
    if (members != all_lanes)
        fail(first, first.site, "divergent warp", "only lanes 0x%08x execute it, not all 32",
             members);
}

u32 apply(Reduce op, u32 a, u32 b) {
    switch (op) {
        case Reduce::add: return a + b;
        case Reduce::min_s32: return s32(a) < s32(b) ? a : b;
        case Reduce::min_u32: return a < b ? a : b;
        case Reduce::max_s32: return s32(a) > s32(b) ? a : b;
        case Reduce::max_u32: return a > b ? a : b;
        case Reduce::and_: return a & b;
        case Reduce::or_: return a | b;
        default: return a ^ b;
    }
}

void unpack(Element element, u32 word, s16 *out) {
    for (u32 i = 0; i < 4; i++, word >>= 8) out[i] = element == Element::s8 ? s8(word) : u8(word);
}

void unpack(Element element, u32 word, f32 *out) {
    if (element == Element::tf32) {
        out[0] = BITS(f32, word & ~0x1fffu);  // tensor cores ignore the last 13 bits
        return;
    }
    for (u32 i = 0; i < 2; i++, word >>= 16)
        out[i] = element == Element::f16 ? f16_to_f32(word) : BITS(f32, word << 16);
}

// Lane 4g + t holds, of A, a word of rows g and g + 8 in each half of k; of B, a word of column g
// in each half of k; and of C and D, columns 2t and 2t + 1 of rows g and g + 8. A shape with
// one half of k, or with eight rows, has zeros for the words that it lacks.
template <class Input, class Sum, u32 per_word, class Accumulate>
void multiply(Thread *lanes, const Mma &shape, Accumulate accumulate) {
    constexpr u32 half = 4 * per_word;
    Input a[16][2 * half] = {}, b[8][2 * half] = {};
    for (u32 lane = 0; lane < 32; lane++) {
        const u32 *words = lanes[lane].operands;
        for (u32 part = 0; part < shape.k / half; part++) {
            u32 k = part * half + lane % 4 * per_word;
            unpack(shape.a, words[2 * part], &a[lane / 4][k]);
            unpack(shape.a, words[2 * part + 1], &a[lane / 4 + 8][k]);
            unpack(shape.b, words[4 + part], &b[lane / 4][k]);
        }
    }
    for (u32 lane = 0; lane < 32; lane++)
        for (u32 i = 0; i < 4; i++) {
            const Input *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
            Sum sum = 0;
            for (u32 k = 0; k < 2 * half; k++) sum += row[k] * column[k];
            accumulate(lanes[lane].operands + 6, i, sum);
        }
}

void combine_mma(Thread *lanes, u32 members, const void *argument) {
    require_whole_warp(lanes, members);
    const Mma &shape = *static_cast<const Mma *>(argument);
    if (shape.a == Element::s8 || shape.a == Element::u8)
        multiply<s16, s32, 4>(lanes, shape, [&](u32 *c, u32 i, s32 sum) {
            s64 total = s64(s32(c[i])) + sum;
            c[i] = shape.saturate ? clamp(total, -0x80000000l, 0x7fffffffl) : total;
        });
    else if (shape.a == Element::tf32)
        multiply<f32, f32, 1>(
            lanes, shape, [](u32 *c, u32 i, f32 sum) { c[i] = BITS(u32, BITS(f32, c[i]) + sum); });
    else
        multiply<f32, f32, 2>(lanes, shape, [&](u32 *c, u32 i, f32 sum) {
            u16 *halves = reinterpret_cast<u16 *>(c);
            if (shape.half_accumulator)
                halves[i] = f32_to_f16(f16_to_f32(halves[i]) + sum);
            else
                c[i] = BITS(u32, BITS(f32, c[i]) + sum);
        });
}

}  // namespace

void sync_warp(u32 mask, u32 site) { meet(mask, site, nullptr, nullptr); }

u64 shuffle(Shuffle mode, u32 value, u32 b, u32 bounds, u32 mask, u32 site) {
    s32 lane = self().laneid, offset = b & 31, segment = bounds >> 8 & 31;
    s32 limit = (lane & segment) | (bounds & 31 & ~segment);
    s32 source = mode == Shuffle::up     ? lane - offset
                 : mode == Shuffle::down ? lane + offset
                 : mode == Shuffle::bfly ? lane ^ offset
                                         : (lane & segment) | (offset & ~segment);
    bool in_range = mode == Shuffle::up ? source >= limit : source <= limit;
    enum { given, from, received };
    u32 operands[] = {value, u32(in_range ? source : lane), 0};
    meet(mask, site, operands, [](Thread *lanes, u32 members, const void *) {
        FOR_LANES(lane, members) {
            u32 *mine = lanes[lane].operands;
            if (UNLIKELY(!(members >> mine[from] & 1)))
                fail(lanes[lane], lanes[lane].site, "divergent warp",
                     "shuffle from lane %u, which does not execute it", mine[from]);
            mine[received] = lanes[mine[from]].operands[given];
        }
    });
    return operands[received] | u64(in_range) << 32;
}

u32 reduce(Reduce op, u32 value, u32 mask, u32 site) {
    meet(
        mask, site, &value,
        [](Thread *lanes, u32 members, const void *op) {
            u32 total = *lanes[__builtin_ctz(members)].operands;
            FOR_LANES(lane, members & (members - 1))
                total = apply(*static_cast<const Reduce *>(op), total, *lanes[lane].operands);
            FOR_LANES(lane, members) *lanes[lane].operands = total;
        },
        &op);
    return value;
}

u32 ballot(bool vote, u32 mask, u32 site) {
    return reduce(Reduce::or_, u32(vote) << self().laneid, mask, site);
}

// Lane 8m + r gives the address of row r of matrix m. Lane 4g + t receives, of each matrix,
// elements 2t and 2t + 1 of row g, or of column g when transposing.
void load_matrices(u32 *out, u64 row_address, u32 count, bool transpose, u32 site) {
    u32 operands[8];  // the row that this lane read, then its fragments
    if (self().laneid < 8 * count) memcpy(operands, shared_at(row_address, 16, load, site), 16);
    struct Layout {
        u32 count;
        bool transpose;
    } layout = {count, transpose};
    meet(
        all_lanes, site, operands,
        [](Thread *lanes, u32 members, const void *argument) {
            require_whole_warp(lanes, members);
            auto [count, transpose] = *static_cast<const Layout *>(argument);
            for (u32 matrix = 0; matrix < count; matrix++) {
                auto at = [&](u32 row, u32 column) -> u32 {
                    return reinterpret_cast<u16 *>(lanes[8 * matrix + row].operands)[column];
                };
                for (u32 lane = 0; lane < 32; lane++) {
                    u32 g = lane / 4, t = lane % 4;
                    lanes[lane].operands[4 + matrix] = transpose
                                                           ? at(2 * t, g) | at(2 * t + 1, g) << 16
                                                           : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
                }
            }
        },
        &layout);
    memcpy(out, operands + 4, 4 * count);
}

void mma(u32 *registers, Mma shape, u32 site) {
    meet(all_lanes, site, registers, combine_mma, &shape);
}

}  // namespace sim
