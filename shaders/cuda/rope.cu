// Rotary embedding. A thread turns one pair: (2i, 2i + 1) of a head, or (i, i + pairs) if NEOX.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/fault.cu"
#include "include/rotation.cu"

#buffer const float* x
#buffer const int* positions
#buffer const uint2* turns
#buffer float* out
#buffer int2* fault

extern "C" __global__ void __launch_bounds__(THREADS) rope(${parameters()}) {
    follow_earlier_kernels();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    const u32 head = index / pairs, pair = index % pairs;
    const int position = positions[head / heads % position_count];
    if (u32(position) >= position_limit) report(fault, check, position);
    const float2 turn = rotation(position, turns[pair]);
    const auto turned = [=](float2 v) { return float2{v.x * turn.x - v.y * turn.y, v.x * turn.y + v.y * turn.x}; };
#if NEOX
    const u32 first = 2 * head * pairs + pair;
    const float2 result = turned({x[first], x[first + pairs]});
    out[first] = result.x;
    out[first + pairs] = result.y;
#else
    reinterpret_cast<float2*>(out)[index] = turned(reinterpret_cast<const float2*>(x)[index]);
#endif
}
