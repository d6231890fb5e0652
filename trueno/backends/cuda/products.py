"""The shapes that products take on an NVIDIA GPU."""

from trueno.backends.cuda.devices import gpu_of
from trueno.backends.cuda.fp8 import Fp8Kernels
from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.products import ProductLowering
from trueno.kernels.lowering.products.operands import Matrix
from trueno.kernels.lowering.products.shapes import GemvShape, ProductTile, Shapes
from trueno.runtime.recorder import Recorder

_WARP = 32
# The GEMV's launch bounds keep this many of its threads on each SM.
_GEMV_THREADS_PER_SM = 512
_GEMV_PADDING_BYTES = 512
# What a block's start and its stores cost, in steps of its loop.
_OVERHEAD_STEPS = 4
_MOST_SPLITS = 32


class CudaShapes(Shapes):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._sms = gpu_of(recorder).multiprocessors
        self._has_mma = gpu_of(recorder).architecture >= 80

    def gemv(self, units: int, tokens: int, all_rows: int) -> GemvShape:
        tiles, sms = self.tiles, self._sms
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
        return GemvShape(
            threads,
            lanes,
            rows,
            shared_bytes=_GEMV_PADDING_BYTES,
            resident_groups=resident,
            fixes_columns=True,
        )

    def quantize_threads(self) -> int:
        return 256

    def has_int8_dot(self) -> bool:
        return True

    def narrows(self, matrix: Matrix) -> bool:
        weight = matrix.weight
        return self._has_mma and weight.dtype in ("f16", "bf16") and weight.shape[-1] % 16 == 0

    def gemm(self, matrix: Matrix) -> ProductTile:
        step = 128 if matrix.is_quantized else 64
        return ProductTile("gemm", 128, 128, step, defines={"MMA": self._has_mma})

    def staged_sums(self, batches: int, tokens: int, rows: int, packed: bool) -> tuple[int, int]:
        # Only 8 x 8 sums to a thread keep the multipliers busier than shared memory.
        fills = batches * (tokens // 128) * (rows // 128) >= self._sms
        return (8, 8) if packed or fills else (4, 4)

    def split_steps(self, workgroups: int, steps: int) -> int:
        """An SM runs one block at a time, so the fewest steps in all its waves of blocks win."""

        def cost(each: int) -> int:
            waves = ceil_div(workgroups * ceil_div(steps, each), self._sms)
            return waves * (each + _OVERHEAD_STEPS) + _OVERHEAD_STEPS * (each < steps)

        most = _MOST_SPLITS if workgroups < self._sms else 1
        return min((ceil_div(steps, splits) for splits in range(1, most + 1)), key=cost)


class CudaProducts(ProductLowering):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, Fp8Kernels(recorder, CudaShapes(recorder)))
