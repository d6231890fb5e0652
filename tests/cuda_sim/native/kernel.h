// All that a translated kernel may call. It includes nothing, because every kernel's build
// parses it. A `site` is the number of a PTX instruction within its kernel.
//
// Kernels run with the CPU set to flush subnormals, so a plain C++ float operation means
// `.rn.ftz`, which is what CuPy's flags make of nearly all of them. The rest call `exact`.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define BITS(type, value) __builtin_bit_cast(type, value)

namespace sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long;
using s128 = __int128;
using f32 = float;
using f64 = double;

// Threads (scheduler.cpp)

struct Dim {
    u32 x, y, z;
};
struct Position {
    Dim tid;
    u32 laneid, warpid, carry;
};
extern Position *position;
extern Dim ntid, ctaid, nctaid;
extern u32 dynamic_smem_size;
extern const u64 *module_variables;

// Waits for the block, and returns how many of its threads passed true.
u32 barrier(bool vote, u32 site);
u32 barrier_arrivals();
u32 active_mask(u32 site);
[[noreturn]] void exit_thread();
[[noreturn]] void trap(u32 site);
[[noreturn]] void assertion_failed(u64 message, u32 line, u32 site);

// Memory (memory.cpp, shared.cpp). Each function checks an access and says where its bytes are.

enum Access { load, store, atomic };
constexpr u64 shared_window = 1ul << 56, local_window = 2ul << 56, window_size = 1 << 24;

u8 *global_at(u64 address, u32 size, Access access, u32 site);
u8 *shared_at(u64 address, u32 size, Access access, u32 site);
u8 *local_at(u64 address, u32 size, Access access, u32 site);
u8 *generic_at(u64 address, u32 size, Access access, u32 site);
void copy_async(u64 to, u64 from, u32 size, u32 source_size, u32 site);
void commit_copies();
void wait_for_copies(u32 groups_left);

// Dependent launch (overlap.cpp)

void wait_for_earlier_grids();
void launch_dependents();
u8 *read_only_at(u64 address, u32 size, Access access, u32 site);  // `ld.global.nc`

// Warps (warp.cpp)

enum class Shuffle { up, down, bfly, idx };
enum class Reduce { add, min_s32, min_u32, max_s32, max_u32, and_, or_, xor_ };
enum class Element { s8, u8, f16, bf16, tf32 };
struct Mma {
    Element a, b;
    u32 k;
    bool half_accumulator, saturate;
};

void sync_warp(u32 mask, u32 site);
// The value is in the low word; bit 32 says whether the source lane was in range.
u64 shuffle(Shuffle mode, u32 value, u32 lane, u32 bounds, u32 mask, u32 site);
u32 ballot(bool vote, u32 mask, u32 site);
u32 reduce(Reduce op, u32 value, u32 mask, u32 site);
void load_matrices(u32 *out, u64 row_address, u32 count, bool transpose, u32 site);
// `registers` holds the fragments of A (4 words), B (2) and C (4); D replaces C.
void mma(u32 *registers, Mma shape, u32 site);

// Floating point (floats.cpp)

enum Rounding { rn, rm, rp, rz };  // in the order of x86's control register
enum class Exact { add, sub, mul, div, fma, sqrt };
enum class Approx { ex2, lg2, sin, cos, tanh, rsqrt };
enum class Format { f16, bf16, tf32, e4m3, e5m2 };

f32 exact(Exact op, Rounding rounding, bool ftz, f32 a, f32 b = 0, f32 c = 0);
f64 exact(Exact op, Rounding rounding, bool ftz, f64 a, f64 b = 0, f64 c = 0);
f64 approximate(Approx op, f64 x);
f32 narrow(long double x, Rounding rounding, bool ftz);
f64 narrow_to_f64(long double x, Rounding rounding);
f64 widen(f32 x);  // keeps subnormals
f64 round_to_integer(f64 x, Rounding rounding);
f64 decode(Format format, u32 bits);
u32 encode(Format format, f64 x, Rounding rounding, bool satfinite);

INLINE f32 f16_to_f32(u32 bits) {
    f32 x;
    asm("vmovd %1, %0; vcvtph2ps %0, %0" : "=x"(x) : "r"(bits));
    return x;
}

INLINE u16 f32_to_f16(f32 x) {
    u32 bits;
    asm("vcvtps2ph $0, %1, %1; vmovd %1, %0" : "=r"(bits), "+x"(x));
    return bits;
}

INLINE f32 flush(f32 x) {
    u32 bits = BITS(u32, x);
    return BITS(f32, bits & 0x7f800000 ? bits : bits & 0x80000000);
}

INLINE u32 flush_f16(u32 bits) { return bits & 0x7c00 ? bits : bits & 0x8000; }

// The asm hides where the value came from, or the compiler would go back to comparing in SSE.
INLINE long double unflushed(long double x) {
    asm("" : "+t"(x));
    return x;
}

// A NaN loses to a number, and -0 is less than +0.
f32 minimum(f32 a, f32 b);
f32 maximum(f32 a, f32 b);
f64 minimum(f64 a, f64 b);
f64 maximum(f64 a, f64 b);

INLINE f64 relu(f64 x) { return x < 0 ? 0 : x; }
INLINE f64 saturate(f64 x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
INLINE f32 saturate(f32 x) {  // by its bits, to keep subnormals
    u32 bits = BITS(u32, x);
    return BITS(f32, bits > 0x7f800000 ? 0 : bits > 0x3f800000 ? 0x3f800000 : bits);
}
template <class T>
INLINE T clamp(T x, T low, T high) {
    return x < low ? low : x > high ? high : x;
}

template <class T>
INLINE T to_integer(f64 x, T low, T high) {
    return x != x ? 0 : x <= f64(low) ? low : x >= f64(high) ? high : T(x);
}

// Integers (integers.cpp)

u32 permute(u32 a, u32 b, u32 selector);
u64 extract_field(u64 a, u32 start, u32 length, u32 width, bool is_signed);
u64 insert_field(u64 field, u64 into, u32 start, u32 length, u32 width);
u64 reverse_bits(u64 a, u32 width);

// One asm statement is far quicker to compile than four multiplications, and quicker to run.
#define DP4A(name, extend_a, extend_b)                                                 \
    INLINE u32 name(u32 a, u32 b) {                                                    \
        f32 x, y;                                                                      \
        asm("vmovd %3, %1; vmovd %4, %2; " extend_a " %1, %1; " extend_b               \
            " %2, %2;"                                                                 \
            "vpmaddwd %1, %2, %1; vpsrlq $32, %1, %2; vpaddd %1, %2, %1; vmovd %1, %0" \
            : "=r"(a), "=&x"(x), "=&x"(y)                                              \
            : "r"(a), "r"(b));                                                         \
        return a;                                                                      \
    }
DP4A(dp4a_s32_s32, "vpmovsxbw", "vpmovsxbw")
DP4A(dp4a_s32_u32, "vpmovsxbw", "vpmovzxbw")
DP4A(dp4a_u32_s32, "vpmovzxbw", "vpmovsxbw")
DP4A(dp4a_u32_u32, "vpmovzxbw", "vpmovzxbw")

}  // namespace sim
