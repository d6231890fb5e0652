// Attention works on heads in octets of eight values, which are 16 bytes of f16.
constexpr u32 HEAD_DIM = ${HEAD_DIM};
constexpr u32 OCTETS = ceil_div(HEAD_DIM, 8);
// A head of values may be shorter than one of keys.
constexpr u32 VALUE_DIM = ${VALUE_DIM};
constexpr u32 VALUE_OCTETS = ceil_div(VALUE_DIM, 8);

struct Octet { float4 low, high; };

__device__ Octet operator*(Octet a, float b) { return {a.low * b, a.high * b}; }
__device__ float dot(Octet a, Octet b, float sum) { return dot(a.high, b.high, dot(a.low, b.low, sum)); }
__device__ Octet widened(Octet octet) { return octet; }

__device__ Octet scaled_add(Octet a, float factor, Octet sum) {
    return {scaled_add(a.low, factor, sum.low), scaled_add(a.high, factor, sum.high)};
}
