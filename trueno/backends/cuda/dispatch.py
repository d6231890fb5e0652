"""The shapes that the shared lowering takes on an NVIDIA GPU."""

from collections.abc import Sequence

from trueno.backends.cuda.fp8 import Fp8Lowering
from trueno.graph.cache import PAGE_TOKENS
from trueno.kernels.lowering.attention import SPLIT_FROM, heads_to_share
from trueno.kernels.lowering.products import GemvShape, Matrix
from trueno.kernels.lowering.reductions import row_threads
from trueno.kernels.tiles import tiles_of
from trueno.runtime.memory import ceil_div

_WARP = 32
# The GEMV's launch bounds keep this many of its threads on each SM.
_GEMV_THREADS_PER_SM = 512
_GEMV_PADDING_BYTES = 512
_SMALLEST_GEMM_TILE = 16
# Each of a decoding block's eight warps leaves a result for each head in shared memory.
_DECODE_HEAD_VALUES = 1024


class CudaDispatch(Fp8Lowering):
    """Lowers a graph to the kernels in `shaders/cuda`."""

    def _gemv_shape(
        self, units: int, tokens: int, matrices: Sequence[Matrix], gated: bool
    ) -> GemvShape:
        tiles, sms = tiles_of(self.device), self._gpu.multiprocessors
        all_rows = sum(matrix.rows for matrix in matrices[gated:])
        # A warp to a row reads whole sectors of every plane. Half a warp, where that idles none.
        lanes = 8 if units <= 8 else 16 if units <= 16 or units in (48, 80, 112) else _WARP
        lanes = min(lanes, tiles.gemv_lanes)
        # More rows to a thread load fewer activations, as long as the card stays full of threads.
        is_inline = tokens <= tiles.inline_tokens
        rows = min(tiles.gemv_rows * (1 if tokens <= 2 else 2), 4)
        wanted = sms * _GEMV_THREADS_PER_SM * (3 if tokens <= 2 else 2) // 4
        while rows > 1 and all_rows * lanes < wanted * rows:
            rows //= 2
        # Every block that quantizes x repeats the same work, so those are made fewer and larger.
        usual = max(tiles.gemv_threads, _WARP)
        threads = usual * (2 if is_inline else 1)
        while threads > min(usual, 128) and all_rows * lanes < sms * threads * rows:
            threads //= 2
        resident = sms * _GEMV_THREADS_PER_SM // threads
        return GemvShape(threads, lanes, rows, _GEMV_PADDING_BYTES, resident)

    def _quantize_threads(self, columns: int) -> int:
        return row_threads(columns)

    def _gemm_tile(self, tokens: int, rows: int) -> tuple[int, int, dict[str, int]]:
        most_tokens = 16 * tiles_of(self.device).gemm_tokens
        tile_tokens = min(most_tokens, 16 if tokens <= 16 else 32 if tokens <= 32 else 64)
        tile_rows = 128 if tile_tokens == 64 else 64
        # A large tile decodes and loads the least, but a short prompt needs a block for each SM.
        while (
            ceil_div(tokens, tile_tokens) * ceil_div(rows, tile_rows) < self._gpu.multiprocessors
            and max(tile_rows, tile_tokens) > _SMALLEST_GEMM_TILE
        ):
            if tile_rows >= tile_tokens:
                tile_rows //= 2
            else:
                tile_tokens //= 2
        defines = {"TILE_TOKENS": tile_tokens, "TILE_ROWS": tile_rows}
        return tile_tokens, tile_rows, {**defines, "MMA": self._gpu.architecture >= 80}

    def _float_tile(self, batches: int, tokens: int, rows: int) -> tuple[int, int]:
        # Only 8 x 8 sums to a thread keep the multipliers busier than shared memory.
        if batches * (tokens // 128) * (rows // 128) >= self._gpu.multiprocessors:
            return 128, 128
        return super()._float_tile(batches, tokens, rows)

    def _attention_tile(self, planes: int, queries: int, head_dim: int) -> tuple[int, int]:
        fills = planes * (queries // 32) >= self._gpu.multiprocessors
        tile = self._fitting_tile((32, 16, 8) if fills else (16, 8), head_dim)
        return tile, 128

    def _decode_shape(
        self, heads: int, group: int, head_dim: int, capacity: int
    ) -> tuple[int, int, int]:
        tiles = tiles_of(self.device)
        # A warp takes a page at a time.
        warps, splits = tiles.attention_threads // PAGE_TOKENS, 1
        if capacity > SPLIT_FROM:
            splits = min(tiles.attention_splits, ceil_div(capacity, warps * PAGE_TOKENS))
        elif heads < 2 * self._gpu.multiprocessors:
            # Few blocks, each with a whole context: more warps shorten the chain of loads.
            warps *= 2
        # Heads that share their keys load them once, as far as that leaves a block for each SM.
        spare = heads * splits // self._gpu.multiprocessors
        most = min(spare, _DECODE_HEAD_VALUES // head_dim)
        return warps * _WARP, splits, heads_to_share(group, most)
