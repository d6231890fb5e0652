// Carries the tiles of attention.wgsl to shared memory. NAME is "key" or "value", and BUFFER holds
// those where there is no cache, in heads of SIZE. Octets keep the order that they have in memory:
// adjacent ones belong to one key or, if BY_OCTET, are the same octet of adjacent keys.
#takes NAME, BUFFER, SIZE, BY_OCTET
#if BY_OCTET
const ${NAME}_STEP = 1u;
const ${NAME}_OCTET_STEP = KEYS;
#else
const ${NAME}_STEP = SLICE * LANES;
const ${NAME}_OCTET_STEP = 1u;
#endif
#if not CACHE
#include "include/head_quads.wgsl" BUFFER, SIZE
#endif

// The low quads of the octets, and then the high ones.
var<workgroup> ${NAME}_tile: array<vec4<f32>, 2u * ITEMS>;

// Keys outside the stretch become zeros: what a recycled page holds there must not reach a sum.
fn ${NAME}_item(stretch: Stretch, first_key: u32, item: u32) -> Octet {
    let key = first_key + item / ${NAME}_STEP % KEYS;
    let octet = item / ${NAME}_OCTET_STEP % (SLICE * LANES);
    if item >= ITEMS || octet >= ${(SIZE + 7) // 8}u || key < stretch.oldest || key >= stretch.end {
        return Octet();
    }
#if CACHE
    return cached_${NAME}(slot_of(stretch.sequence, key, stretch.kv_head), octet);
#else
    let head = (stretch.sequence * params.keys + key) * params.kv_heads + stretch.kv_head;
    return Octet(${BUFFER}_quad(head, 8u * octet), ${BUFFER}_quad(head, 8u * octet + 4u));
#endif
}

fn load_${NAME}s(stretch: Stretch, first_key: u32, thread: u32) -> array<Octet, CARRIED> {
    var octets: array<Octet, CARRIED>;
    #pragma unroll
    for (var i = 0u; i < CARRIED; i++) { octets[i] = ${NAME}_item(stretch, first_key, i * THREADS + thread); }
    return octets;
}

fn stage_${NAME}s(octets: array<Octet, CARRIED>, thread: u32) {
    #pragma unroll
    for (var i = 0u; i < CARRIED; i++) {
        let item = i * THREADS + thread;
        if item < ITEMS {
            ${NAME}_tile[item] = octets[i][0];
            ${NAME}_tile[ITEMS + item] = octets[i][1];
        }
    }
}

// A quad of a lane's slice.
fn staged_${NAME}(key: u32, lane: u32, quad: u32) -> vec4<f32> {
    let in_slice = quad % 2u * ITEMS + key * ${NAME}_STEP + quad / 2u * ${NAME}_OCTET_STEP;
    return ${NAME}_tile[lane * SLICE * ${NAME}_OCTET_STEP + in_slice];
}
