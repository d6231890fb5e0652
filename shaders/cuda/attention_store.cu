// The first half of attention for runs of tokens: the rotated q goes to `out`, and if STORES, the
// rotated k and v into the cache. A thread takes an octet of a head of q, or of k and v.
#include "include/entry.cu"
#include "include/dependent_launch.cu"
#include "include/workgroup.cu"
#include "include/new_token.cu"
#include "include/sequences.cu"

#buffer const int* starts
#buffer Octet* out

extern "C" __global__ void __launch_bounds__(THREADS) attention_store(${parameters()}) {
    follow_earlier_kernels();
    const auto pool = THE_CACHE;
    const u32 index = blockIdx.x * THREADS + threadIdx.x, members = sharing + ${int(STORES)};
    const u32 octet = index % OCTETS, member = index / OCTETS % members, family = index / OCTETS / members;
    const u32 kv_head = first_kv_head + family % launch_kv_heads;
    const Tile tile = Sequences{starts, sequences, rows}.tile_at(family / launch_kv_heads, 1, 1);
    if (tile.first >= tile.rows) return;
    const u32 row = tile.first_row + tile.first, head = row * kv_heads + kv_head;
    const int found = tile.sequence == sequences ? -1 : pool.position_of(row);
    const u32 position = found;
    const uint3 angles = pool.angles_of(row);
    if (member < sharing) {
        const u32 query = head * sharing + member;
        out[query * OCTETS + octet] = found < 0 ? Octet{} : TURNED_HEAD(q, query)(octet);
#if STORES
    } else if (found >= 0) {
        const Loaded key = as_cached(TURNED_HEAD(k, head)(octet));
        const Loaded value = as_cached(VALUE_OCTET(head, octet));
        store_token(pool.page_of(tile.sequence, position, kv_head), position, octet, key, value);
#endif
    }
}
