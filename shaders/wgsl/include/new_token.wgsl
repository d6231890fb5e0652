// The q, and if STORES the k and v, of tokens that enter the cache, an octet at a time. Those in
// NORMS are normalized by head, and q and k are rotated. `head` counts the heads of all rows.
alias Octet = mat2x4<f32>;
const HEAD_DIM = ${HEAD_DIM}u;
const OCTETS = HEAD_DIM / 8u;
const VALUE_DIM = ${VALUE_DIM}u;
const VALUE_OCTETS = VALUE_DIM / 8u;

#include "include/cache.wgsl" STORES
#include "include/rotation.wgsl"

// WebGPU promises eight storage buffers, and Metal gives no more, so small tables are uniforms.
// For each value of a head: its frequency, the value that it pairs with and their axis, and its magnitude.
var<uniform> turns: array<vec4<u32>, HEAD_DIM>;

fn angles_of(row: u32) -> vec3<u32> { return vec3(place_column(row, 3u), place_column(row, 4u), place_column(row, 5u)); }

#for name in "qkv" if STORES else "q"
#if name != "v" or not LATENT
var<storage, read> ${name}: array<f32>;
#endif
#if name in NORMS
var<uniform> ${name}_gamma: array<vec4<f32>, 2u * OCTETS>;
#endif

// What normalizes a head.
fn ${name}_factor(head: u32) -> f32 {
#if name in NORMS
    var squares = vec4(0.0);
    for (var i = head * HEAD_DIM; i < (head + 1u) * HEAD_DIM; i += 4u) {
        let quad = vec4(${name}[i], ${name}[i + 1u], ${name}[i + 2u], ${name}[i + 3u]);
        squares += quad * quad;
    }
    return inverseSqrt(total(squares) / ${HEAD_DIM}.0 + params.${name}_eps);
#elif name == "v" and LATENT
    return k_factor(head);
#else
    return 1.0;
#endif
}

fn ${name}_gained(head: u32, i: u32) -> f32 {
#if name in NORMS
    return ${name}[head * HEAD_DIM + i] * ${name}_gamma[i / 4u][i % 4u];
#elif name != "v"
    return ${name}[head * HEAD_DIM + i];
#elif LATENT
    return k_gained(head, i + (HEAD_DIM - VALUE_DIM));
#else
    return v[head * VALUE_DIM + i];
#endif
}

fn ${name}_turned(head: u32, i: u32, angles: vec3<u32>) -> f32 {
#if name == "v" and LATENT
    return k_turned(head, i + (HEAD_DIM - VALUE_DIM), angles);
#elif name == "v"
    return v_gained(head, i);
#else
    let entry = turns[i];
    let other = entry.z & 0xffffu;
    let axis = entry.z >> 16u;
    let angle = select(select(angles.z, angles.y, axis == 1u), angles.x, axis == 0u);
    let turn = rotation(angle, entry.xy) * bitcast<f32>(entry.w);
    return ${name}_gained(head, i) * turn.x + ${name}_gained(head, other) * select(turn.y, -turn.y, other > i);
#endif
}

fn ${name}_octet(head: u32, octet: u32, angles: vec3<u32>) -> Octet {
    var values: Octet;
    #pragma unroll
    for (var i = 0u; i < 8u; i++) { values[i / 4u][i % 4u] = ${name}_turned(head, 8u * octet + i, angles); }
    return values;
}
#endfor

#if STORES
// An octet of a key and of a value as the cache holds them, and the steps of their blocks.
struct Token { key: Stored, value: Stored, steps: u32 }

fn new_token(head: u32, octet: u32, angles: vec3<u32>) -> Token {
    let factors = vec2(k_factor(head), v_factor(head));
    let value_octet = min(octet, VALUE_OCTETS - 1u);
    var peaks = vec2(0.0);
#if CACHE == "q8_0"
    for (var i = 0u; i < 32u; i++) {
        // By their bits, among which a NaN is the largest and so survives.
        let sizes = abs(vec2(k_turned(head, octet / 4u * 32u + i, angles), v_turned(head, value_octet / 4u * 32u + i, angles)) * factors);
        peaks = bitcast<vec2<f32>>(max(bitcast<vec2<u32>>(peaks), bitcast<vec2<u32>>(sizes)));
    }
#endif
    return Token(
        to_cache(k_octet(head, octet, angles) * factors.x, peaks.x),
        to_cache(v_octet(head, value_octet, angles) * factors.y, peaks.y),
        to_f16_pair(peaks / 127.0),
    );
}

fn store_token(at: Slot, octet: u32, token: Token) {
    if at.valid {
        cache[key_index(at, octet)] = token.key;
#if not LATENT
        if octet < VALUE_OCTETS { cache[value_index(at, octet)] = token.value; }
#endif
#if CACHE == "q8_0"
        if octet % 4u == 0u { cache[steps_index(at, octet)][at.slot % 2u] = token.steps; }
#endif
    }
}
#endif
