"""The shapes that attention takes on an NVIDIA GPU."""

from trueno.backends.cuda.devices import gpu_of
from trueno.core.numbers import ceil_div
from trueno.graph.cache import PAGE_TOKENS
from trueno.kernels.lowering.attention import SPLIT_FROM, AttentionLowering, heads_to_share
from trueno.kernels.tiles import tiles_of

_WARP = 32
# Each of a decoding block's eight warps leaves a result for each head in shared memory.
_DECODE_HEAD_VALUES = 1024


class CudaAttention(AttentionLowering):
    def attention_tile(self, planes: int, queries: int, head_dim: int) -> tuple[int, int]:
        fills = planes * (queries // 32) >= gpu_of(self.recorder).multiprocessors
        tile = self.fitting_tile((32, 16, 8) if fills else (16, 8), head_dim)
        return tile, 128

    def decode_shape(
        self, heads: int, group: int, head_dim: int, capacity: int
    ) -> tuple[int, int, int]:
        tiles = tiles_of(self.recorder.device)
        # A warp takes a page at a time.
        warps, splits = tiles.attention_threads // PAGE_TOKENS, 1
        if capacity > SPLIT_FROM:
            splits = min(tiles.attention_splits, ceil_div(capacity, warps * PAGE_TOKENS))
        elif heads < 2 * gpu_of(self.recorder).multiprocessors:
            # Few blocks, each with a whole context: more warps shorten the chain of loads.
            warps *= 2
        # Heads that share their keys load them once, as far as that leaves a block for each SM.
        spare = heads * splits // gpu_of(self.recorder).multiprocessors
        most = min(spare, _DECODE_HEAD_VALUES // head_dim)
        return warps * _WARP, splits, heads_to_share(group, most)
