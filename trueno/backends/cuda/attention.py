"""The shapes that attention takes on an NVIDIA GPU."""

from trueno.backends.cuda.devices import gpu_of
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
from trueno.kernels.tiles import tiles_of

_WARP = 32
# A decoding warp keeps a result for each of its block's heads in registers.
_DECODE_HEAD_VALUES = 1024
# Decoding has one kernel for fewer rows than this, and one for the rest.
_MANY_ROWS = 8


class CudaAttention(AttentionLowering):
    def tile(self, heads: Heads, queries: int) -> AttentionTile:
        if self._takes_tensor_cores(heads):
            warps = min(max(4, SHARING_TOKENS * heads.sharing // 16), 8)
            keys = 32 if heads.head_dim <= 128 else 16
            return AttentionTile("attention_mma", warps * _WARP, 16 * warps, keys)
        # Large tiles load the least, but a short input needs a block for each SM.
        is_large = queries >= 64 * gpu_of(self.recorder).multiprocessors
        most = SHARING_TOKENS * heads.sharing if heads.cache else 64 if is_large else 16
        # Shared memory holds a tile of queries, one of keys or values, and their scores.
        row_bytes = 16 * (2 * ceil_div(heads.head_dim, 8) + 1)
        size, keys = next(
            (size, keys)
            for size, keys in ((64, 32), (64, 16), (32, 32), (16, 32), (16, 16), (8, 8))
            if size < 2 * most
            and (size + keys) * row_bytes + 4 * keys * (size + 4)
            <= self.recorder.limits.shared_bytes
        )
        return AttentionTile("attention", max(128, 4 * size), size, keys)

    def decoder(self, heads: Heads, rows: int) -> Decoder:
        # A warp takes a page at a time.
        keys = tiles_of(self.recorder.device).attention_threads
        blocks = heads.kv_heads * heads.sharing * self.splits(heads.capacity, keys)
        blocks *= 1 if rows < _MANY_ROWS else _MANY_ROWS
        spare = blocks // gpu_of(self.recorder).multiprocessors
        if heads.capacity <= SPLIT_FROM and spare < 2:
            # Few blocks, each with a whole context: more warps shorten the chain of loads.
            keys *= 2
        # Heads that share their keys load them once, as far as that leaves a block for each SM.
        shared = heads_to_share(heads.sharing, min(spare, _DECODE_HEAD_VALUES // heads.head_dim))
        return Decoder(keys // PAGE_TOKENS * _WARP, shared, keys)

    def _takes_tensor_cores(self, heads: Heads) -> bool:
        """A warp's registers hold its 16 queries and their results, for heads of up to 256."""
        return (
            heads.cache in ("f16", "q8_0")
            and self.recorder.device.config.activations != "f32"
            and gpu_of(self.recorder).architecture >= 80
            and heads.head_dim in range(16, 257, 16)
        )
