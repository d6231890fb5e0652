"""The shapes that products take on an NVIDIA GPU."""

import math

from trueno.backends.cuda.devices import gpu_of
from trueno.backends.cuda.fp8 import Fp8Kernels
from trueno.backends.cuda.gemm import GemmPlanner, launch_gemm
from trueno.backends.cuda.paths import HALF_TENSOR_CORES, INT8_TENSOR_CORES, TF32_TENSOR_CORES
from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.products import ProductLowering
from trueno.kernels.lowering.products.operands import Activations, Matrix
from trueno.kernels.lowering.products.shapes import GemvShape, ProductTile, Shapes
from trueno.kernels.paths import may_take
from trueno.runtime.recorder import Recorder

_WARP = 32
# The GEMV's launch bounds keep this many of its threads on each SM.
_GEMV_THREADS_PER_SM = 512
_GEMV_PADDING_BYTES = 512
_MOST_GEMV_ROWS, _FEWEST_GEMV_THREADS = 4, 128
# Up to this many tokens, a thread of the GEMV has half the registers, and so twice as many run.
_FEW_TOKENS = 2
# A longer row idles too few lanes of its last load for half a warp to be worth it.
_MOST_UNITS_FOR_HALF_A_WARP = 112
# What the start and the stores of a block of `matmul` cost, in steps of its loop.
_OVERHEAD_STEPS = 4
_MOST_SPLITS = 32
_LARGE_MATMUL_TILE = 128
# The columns of a step of `matmul_tf32`.
_TF32_STEP = 32
#: The first architecture whose tensor cores take each type.
_TENSOR_CORES_FROM = {"int8": 75, "f16": 75, "bf16": 80, "tf32": 80}
_TENSOR_CORE_PATHS = {"int8": INT8_TENSOR_CORES, "tf32": TF32_TENSOR_CORES, **HALF_TENSOR_CORES}


class CudaShapes(Shapes):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._gpu = gpu_of(recorder)
        self._sms = self._gpu.multiprocessors

    def gemv(self, units: int, tokens: int, all_rows: int) -> GemvShape:
        lanes = min(_gemv_lanes(units), self.tiles.gemv_lanes)
        rows = self._rows_of_a_team(tokens, all_rows, lanes)
        threads = self._gemv_threads(tokens, all_rows * lanes / rows)
        return GemvShape(
            threads,
            lanes,
            rows,
            shared_bytes=_GEMV_PADDING_BYTES,
            resident_groups=self._sms * _GEMV_THREADS_PER_SM // threads,
            fixes_columns=True,
        )

    def _rows_of_a_team(self, tokens: int, all_rows: int, lanes: int) -> int:
        """More rows load fewer activations, as long as the card stays full of threads."""
        if tokens <= _FEW_TOKENS:
            rows, wanted_occupancy = self.tiles.gemv_rows, 0.75
        else:
            rows, wanted_occupancy = 2 * self.tiles.gemv_rows, 0.5
        rows = min(rows, _MOST_GEMV_ROWS)
        wanted_threads = wanted_occupancy * self._sms * _GEMV_THREADS_PER_SM
        while rows > 1 and all_rows * lanes / rows < wanted_threads:
            rows //= 2
        return rows

    def _gemv_threads(self, tokens: int, all_threads: float) -> int:
        """Those of a block."""
        usual = max(self.tiles.gemv_threads, _WARP)
        # Every block that quantizes x repeats the same work, so those are made fewer and larger.
        threads = 2 * usual if tokens <= self.tiles.inline_tokens else usual
        while threads > min(usual, _FEWEST_GEMV_THREADS) and all_threads / threads < self._sms:
            threads //= 2
        return threads

    def quantize_threads(self) -> int:
        return 256

    def has_int8_dot(self) -> bool:
        return True

    def narrows(self, matrix: Matrix) -> bool:
        weight = matrix.weight
        # The columns of one `mma`.
        is_whole = weight.shape[-1] % 16 == 0
        is_exact = self.recorder.device.config.activations == "f32"
        is_half = weight.dtype in HALF_TENSOR_CORES
        return is_half and is_whole and not is_exact and self.has_tensor_cores(weight.dtype)

    def has_tensor_cores(self, form: str) -> bool:
        """For activations in "int8", "f16", "bf16" or "tf32". The first call runs a trial."""
        if not self.tiles.tensor_cores or self._gpu.architecture < _TENSOR_CORES_FROM[form]:
            return False
        return may_take(self.recorder.device, _TENSOR_CORE_PATHS[form])

    def matmul(self, batches: int, tokens: int, rows: int, packed: bool) -> ProductTile:
        plain = super().matmul(batches, tokens, rows, packed)
        config = self.recorder.device.config
        # A few tokens wait for memory, and not for arithmetic.
        gains = tokens >= self.tiles.matmul_staged_from
        if config.tf32 and config.activations != "f32" and gains and self.has_tensor_cores("tf32"):
            side = plain.tokens
            return ProductTile("matmul_tf32", side, side, _TF32_STEP, defines={"SIDE": side})
        return plain

    def staged_sums(self, batches: int, tokens: int, rows: int, packed: bool) -> tuple[int, int]:
        # Only 8 x 8 sums to a thread keep the multipliers busier than shared memory.
        large_tiles = batches * (tokens // _LARGE_MATMUL_TILE) * (rows // _LARGE_MATMUL_TILE)
        return (8, 8) if packed or large_tiles >= self._sms else (4, 4)

    def split_steps(self, workgroups: int, steps: int) -> int:
        """An SM runs one block at a time, so the fewest steps in all its waves of blocks win."""

        def cost(each: int) -> int:
            waves = ceil_div(workgroups * ceil_div(steps, each), self._sms)
            adding_up = _OVERHEAD_STEPS if each < steps else 0
            return waves * (each + _OVERHEAD_STEPS) + adding_up

        most = _MOST_SPLITS if workgroups < self._sms else 1
        return min((ceil_div(steps, splits) for splits in range(1, most + 1)), key=cost)


def _gemv_lanes(units: int) -> int:
    """A warp to a row reads whole sectors of every plane. Fewer lanes, where a warp would idle."""
    half_a_warp = _WARP // 2
    if units <= half_a_warp:
        return half_a_warp if units > half_a_warp // 2 else half_a_warp // 2
    idles_half_a_warp = units % _WARP == half_a_warp and units <= _MOST_UNITS_FOR_HALF_A_WARP
    return half_a_warp if idles_half_a_warp else _WARP


class CudaKernels(Fp8Kernels):
    shapes: CudaShapes

    def gemm(self, source: Activations, matrix: Matrix, form: str) -> None:
        tokens = math.ceil(self.tokens_of_a_matrix(source, matrix))
        if not (tokens and matrix.rows):
            return
        planner = GemmPlanner(
            gpu_of(self.recorder),
            matrix.weight.dtype,
            has_tensor_cores=self.shapes.has_tensor_cores(form),
            fewest_stages=self.shapes.tiles.gemm_stages,
        )
        if matrix.routing:
            block = planner.blocks(tokens)[0]
        else:
            block = planner.block_that_fills_the_card(tokens, matrix.rows, source.columns)
        product = self.tiled_product(source, matrix, form, planner.product_tile(block))
        # How many of the experts' tiles have any tokens is known only on the device.
        schedule = planner.schedule(
            block, product.tokens.count, matrix.rows, source.columns, may_stream=not matrix.routing
        )
        launch_gemm(self.recorder, product, matrix.epilogue, schedule)


class CudaProducts(ProductLowering):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, CudaKernels(recorder, CudaShapes(recorder)))
