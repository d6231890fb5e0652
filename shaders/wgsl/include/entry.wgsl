// The entry point. It calls the kernel's `run(group, thread)` or, WITH_SUBGROUP_SIZE, its
// `run(group, thread, subgroup_size)`. That size is 0 on a device without subgroups.
#takes WITH_SUBGROUP_SIZE=False
#set HAS_SUBGROUPS = "subgroups" in FEATURES
#include "include/floats.wgsl"

// The launch's number of workgroups, and its scalars.
struct Params {
    groups: u32,
#for name, kind in SCALARS
    ${name}: ${kind},
#endfor
}
var<uniform> params: Params;

@compute @workgroup_size(${THREADS})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) count: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
#if WITH_SUBGROUP_SIZE and HAS_SUBGROUPS
    @builtin(subgroup_size) subgroup_size: u32,
#endif
) {
    unknown_zero = count.z - 1u;
    let group = workgroup_index(id, count);
    if group < params.groups {
#if WITH_SUBGROUP_SIZE
        run(group, thread, ${"subgroup_size" if HAS_SUBGROUPS else "0u"});
#else
        run(group, thread);
#endif
    }
}

const THREADS = ${THREADS}u;
const LOWEST = -0x1.fffffep127f;

fn ceil_div(value: u32, divisor: u32) -> u32 {
    return (value + divisor - 1u) / divisor;
}

fn negative_infinity() -> f32 {
    return from_bits(0xff800000u);
}

fn is_nan(x: f32) -> bool {
    return (bits_of(x) & 0x7fffffffu) > 0x7f800000u;
}

fn total(x: vec4<f32>) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// Which values of a quad exist, if `left` remain in its row.
fn in_row(left: u32) -> vec4<bool> {
    return vec4(0u, 1u, 2u, 3u) < vec4(left);
}

#if "int8_dot" not in FEATURES
// This hides the built-in, on a driver that lacks it or gets it wrong.
fn dot4I8Packed(a: u32, b: u32) -> i32 {
    let shifts = vec4(24u, 16u, 8u, 0u);
    let products = (bitcast<vec4<i32>>(vec4(a) << shifts) >> vec4(24u))
        * (bitcast<vec4<i32>>(vec4(b) << shifts) >> vec4(24u));
    return (products.x + products.y) + (products.z + products.w);
}
#endif
