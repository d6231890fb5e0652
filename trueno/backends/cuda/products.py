"""The shapes that products take on an NVIDIA GPU."""

from collections.abc import Sequence

from trueno.backends.cuda.devices import gpu_of
from trueno.backends.cuda.fp8 import Fp8Lowering
from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.products import GemvShape, Matrix
from trueno.kernels.lowering.rows import row_threads
from trueno.kernels.tiles import tiles_of

_WARP = 32
# The GEMV's launch bounds keep this many of its threads on each SM.
_GEMV_THREADS_PER_SM = 512
_GEMV_PADDING_BYTES = 512
_SMALLEST_GEMM_TILE = 16


class CudaProducts(Fp8Lowering):
    def gemv_shape(
        self, units: int, tokens: int, matrices: Sequence[Matrix], gated: bool
    ) -> GemvShape:
        tiles, sms = tiles_of(self.recorder.device), gpu_of(self.recorder).multiprocessors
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

    def quantize_threads(self, columns: int) -> int:
        return row_threads(columns)

    def gemm_tile(self, tokens: int, rows: int) -> tuple[int, int, dict[str, int]]:
        most_tokens = 16 * tiles_of(self.recorder.device).gemm_tokens
        tile_tokens = min(most_tokens, 16 if tokens <= 16 else 32 if tokens <= 32 else 64)
        tile_rows = 128 if tile_tokens == 64 else 64
        # A large tile decodes and loads the least, but a short prompt needs a block for each SM.
        while (
            ceil_div(tokens, tile_tokens) * ceil_div(rows, tile_rows)
            < gpu_of(self.recorder).multiprocessors
            and max(tile_rows, tile_tokens) > _SMALLEST_GEMM_TILE
        ):
            if tile_rows >= tile_tokens:
                tile_rows //= 2
            else:
                tile_tokens //= 2
        defines = {"TILE_TOKENS": tile_tokens, "TILE_ROWS": tile_rows}
        return tile_tokens, tile_rows, {**defines, "MMA": gpu_of(self.recorder).architecture >= 80}

    def float_tile(self, batches: int, tokens: int, rows: int) -> tuple[int, int]:
        # Only 8 x 8 sums to a thread keep the multipliers busier than shared memory.
        if batches * (tokens // 128) * (rows // 128) >= gpu_of(self.recorder).multiprocessors:
            return 128, 128
        return super().float_tile(batches, tokens, rows)
