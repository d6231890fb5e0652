"""The shapes that attention takes on an NVIDIA GPU."""

from trueno.backends.cuda.devices import gpu_of
from trueno.backends.cuda.paths import ATTENTION_TENSOR_CORES
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PAGE_TOKENS
from trueno.kernels.lowering.attention import (
    SHARING_TOKENS,
    SPLIT_FROM,
    AttentionLowering,
    AttentionTile,
    Decoder,
    Heads,
    heads_to_share,
)
from trueno.kernels.paths import may_take
from trueno.kernels.tiles import tiles_of

_WARP = 32

# On tensor cores, a warp's registers hold 16 queries and their results, for heads of up to 256.
_WARP_QUERIES, _FEWEST_WARPS, _MOST_WARPS = 16, 4, 8
_TENSOR_CORE_HEADS = range(16, 257, 16)
# A larger head leaves registers for half as many keys at a step.
_SMALL_HEAD = 128

#: The queries and keys of a tile of the float32 kernel, best first.
_FLOAT_TILES = ((64, 32), (64, 16), (32, 32), (16, 32), (16, 16), (8, 8))
_FEWEST_FLOAT_THREADS, _THREADS_PER_QUERY = 128, 4

# A decoding warp keeps a result for each of its block's heads in registers.
_DECODE_HEAD_VALUES = 1024
# More heads than this need more registers than two blocks of eight warps have.
_FEW_HEADS, _WARPS_FOR_MANY_HEADS = 4, 4
# While one block of an SM merges its warps' results, another keeps loads in flight.
_DECODE_BLOCKS_PER_SM = 2
# Decoding has one kernel for fewer rows than this, and one for the rest.
_MANY_ROWS = 8


class CudaAttention(AttentionLowering):
    def tile(self, heads: Heads, queries: int) -> AttentionTile:
        if self._takes_tensor_cores(heads):
            return self._tensor_core_tile(heads)
        return self._float_tile(heads, queries)

    def decoder(self, heads: Heads, rows: int) -> Decoder:
        gpu = gpu_of(self.recorder)
        keys = tiles_of(self.recorder.device).attention_threads
        # With one head to a block.
        blocks = heads.kv_heads * heads.sharing * self.splits(heads.capacity, keys)
        if rows >= _MANY_ROWS:
            blocks *= _MANY_ROWS
        blocks_per_sm = blocks // gpu.multiprocessors
        if heads.capacity <= SPLIT_FROM and not blocks_per_sm:
            # Few blocks, each with a whole context: more warps shorten the chain of loads.
            keys *= 2
        # Heads that share their keys load them once, as far as that leaves a block for each SM.
        most = min(blocks_per_sm, _DECODE_HEAD_VALUES // heads.head_dim)
        shared_heads = heads_to_share(heads.sharing, most)
        # A warp takes a page at a time.
        warps = keys // PAGE_TOKENS
        if shared_heads > _FEW_HEADS:
            warps = min(warps, _WARPS_FOR_MANY_HEADS)
        room = min(gpu.shared_bytes // _DECODE_BLOCKS_PER_SM, self.recorder.limits.shared_bytes)
        while warps > 1 and _decode_bytes(heads.head_dim, shared_heads, warps) > room:
            warps //= 2
        return Decoder(warps * _WARP, shared_heads, warps * PAGE_TOKENS)

    def _takes_tensor_cores(self, heads: Heads) -> bool:
        device = self.recorder.device
        return (
            heads.cache is not None
            and heads.cache in ATTENTION_TENSOR_CORES
            and heads.head_dim in _TENSOR_CORE_HEADS
            and heads.value_dim in _TENSOR_CORE_HEADS
            and device.config.activations != "f32"
            and gpu_of(self.recorder).architecture >= 75
            and bool(tiles_of(device).tensor_cores)
            and may_take(device, ATTENTION_TENSOR_CORES[heads.cache])
        )

    def _tensor_core_tile(self, heads: Heads) -> AttentionTile:
        wanted_warps = SHARING_TOKENS * heads.sharing // _WARP_QUERIES
        warps = min(max(wanted_warps, _FEWEST_WARPS), _MOST_WARPS)
        # Later architectures run the same code as sm_80.
        architecture = min(gpu_of(self.recorder).architecture, 80)
        # Without `cp.async`, a step's keys wait in registers, which then hold half as many.
        is_async = architecture >= 80 and heads.cache == "f16"
        keys = 64 if is_async else 32
        if heads.head_dim > _SMALL_HEAD:
            keys //= 2
        defines = {"ARCHITECTURE": architecture}
        return AttentionTile("attention_mma", warps * _WARP, warps * _WARP_QUERIES, keys, defines)

    def _float_tile(self, heads: Heads, all_queries: int) -> AttentionTile:
        if heads.cache:
            wanted = SHARING_TOKENS * heads.sharing
        else:
            # Large tiles load the least, but a short input needs a block for each SM.
            wanted = 64 if all_queries >= 64 * gpu_of(self.recorder).multiprocessors else 16
        queries, keys = next(
            (queries, keys)
            for queries, keys in _FLOAT_TILES
            if queries < 2 * wanted
            and _float_tile_bytes(heads, queries, keys) <= self.recorder.limits.shared_bytes
        )
        threads = max(_FEWEST_FLOAT_THREADS, _THREADS_PER_QUERY * queries)
        return AttentionTile("attention", threads, queries, keys, {})


def _decode_bytes(head_dim: int, heads: int, warps: int) -> int:
    """Shared memory holds the queries and the new key, and a result for each head from each warp
    and from the new token. A result has its peak and its weight."""
    return 4 * ((heads + 1) * head_dim + heads * (warps + 1) * (head_dim + 2))


def _float_tile_bytes(heads: Heads, queries: int, keys: int) -> int:
    """Shared memory holds the queries, the keys or values, and their scores, in padded rows."""
    row_bytes = 16 * (2 * ceil_div(heads.head_dim, 8) + 1)
    return (queries + keys) * row_bytes + 4 * keys * (queries + 4)
