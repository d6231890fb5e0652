// The first half of attention for runs of tokens: the rotated q goes to `out`, and if STORES, the
// rotated k and v into the cache. A thread takes an octet of a head of q, or of k and v.

var<storage, read_write> out: array<Octet>;

// The launch that follows meets every index again, and has a binding to spare for its reports.
fn report(check: u32, value: i32) {}

#include "include/entry.wgsl"
#include "include/sequences.wgsl"
#include "include/new_token.wgsl"

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let members = params.sharing + ${int(STORES)}u;
    let octet = index % OCTETS;
    let member = index / OCTETS % members;
    let family = index / OCTETS / members;
    let kv_head = params.first_kv_head + family % params.launch_kv_heads;
    let tile = tile_at(family / params.launch_kv_heads, 1u, 1u);
    if tile.first >= tile.rows {
        return;
    }
    let row = tile.first_row + tile.first;
    let head = row * params.kv_heads + kv_head;
    let position = select(position_of(row), -1, tile.sequence == params.sequences);
    if member < params.sharing {
        let query = head * params.sharing + member;
        var rotated = Octet();
        if position >= 0 {
            rotated = q_octet(query, octet, angles_of(row)) * q_factor(query);
        }
        out[query * OCTETS + octet] = rotated;
#if STORES
    } else if position >= 0 {
        store_token(slot_of(tile.sequence, u32(position), kv_head), octet, new_token(head, octet, angles_of(row)));
#endif
    }
}
