"""Products in FP8: both operands become E4M3 with a scale for each row, and cuBLASLt multiplies.

Weights are converted for each product, into a temporary, so they stay packed on the device.
"""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np

from trueno.backends.cuda.devices import gpu_of
from trueno.core.errors import DeviceError, UnsupportedError
from trueno.core.numbers import ceil_div, round_up
from trueno.graph.builder import ComputeGraph
from trueno.kernels.lowering.products.kernels import ProductKernels
from trueno.kernels.lowering.products.operands import Activations, Matrix
from trueno.kernels.lowering.products.shapes import Shapes
from trueno.kernels.templates import Shader
from trueno.quant.layout import plane_groups
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.driver import Builtin
from trueno.runtime.recorder import Recorder

#: Stands for the cuBLASLt call in a list of launches. It has no source.
FP8_MATMUL = Builtin("cublaslt_fp8", 1)
_FEWEST_TOKENS = 5
_SIZE_MULTIPLE = 16
# Three bits of mantissa in both operands leave a product of random values 3.7% off.
_PROBE_LIMIT = 0.05
_probed: WeakSet[Device] = WeakSet()


class Fp8Kernels(ProductKernels):
    def __init__(self, recorder: Recorder, shapes: Shapes) -> None:
        super().__init__(recorder, shapes)
        self._fp8_forms: dict[Activations, tuple[Buffer, Buffer]] = {}

    def _meets_fp8(self, source: Activations, matrix: Matrix) -> bool:
        config = self.recorder.device.config
        return (
            config.fp8
            and config.activations != "f32"
            and matrix.weight.dtype != "f32"
            and not matrix.routing
            and source.tokens >= _FEWEST_TOKENS
            and source.columns > 0
            and source.columns % _SIZE_MULTIPLE == 0
        )

    def share_a_gemv(self, source: Activations, matrices: Sequence[Matrix]) -> bool:
        in_fp8 = any(self._meets_fp8(source, matrix) for matrix in matrices)
        return not in_fp8 and super().share_a_gemv(source, matrices)

    def product(self, source: Activations, matrix: Matrix) -> None:
        if not self._meets_fp8(source, matrix):
            return super().product(source, matrix)
        self._require_fp8()
        if source not in self._fp8_forms:
            self._fp8_forms[source] = self._as_fp8(source)
        x, x_scales = self._fp8_forms[source]
        w, w_scales = self._as_fp8(Activations(matrix.weight))
        tokens, rows = x.shape[0], w.shape[0]
        product = self.recorder.scratch((tokens, rows))
        # The sizes of workspace that NVIDIA recommends.
        workspace = self.recorder.scratch(
            ((32 << 20 if gpu_of(self.recorder).architecture >= 90 else 4 << 20) // 4,)
        )
        self.recorder.launch(
            FP8_MATMUL,
            1,
            {"x": x, "w": w, "out": product, "workspace": workspace},
            {"tokens": tokens, "rows": rows, "columns": source.columns},
            nbytes=x.nbytes + w.nbytes + product.nbytes,
        )
        operands = {"product": product, "x_scales": x_scales, "w_scales": w_scales}
        self.recorder.launch(
            Shader.of("fp8_finish", 256, EPILOGUE=matrix.epilogue.form, EXPERTS=None),
            ceil_div(source.tokens * matrix.rows, 256),
            {**operands, **matrix.epilogue.buffers("w")},
            {"tokens": source.tokens, "padded_rows": rows, "w_rows": matrix.rows}
            | matrix.epilogue.params("w"),
        )

    def _as_fp8(self, source: Activations) -> tuple[Buffer, Buffer]:
        """The values, four to a word, and the scales."""
        rows = round_up(source.tokens, _SIZE_MULTIPLE)
        values, scales = (
            self.recorder.scratch((rows, source.columns // 4), "i32"),
            self.recorder.scratch((rows,)),
        )
        self.recorder.launch(
            Shader.of("fp8_convert", 128, FORMAT=source.x.dtype, NORM=source.gamma is not None),
            rows,
            {"w": source.x, "gamma": source.gamma, "values": values, "scales": scales},
            {
                "w_rows": source.tokens,
                "w_plane": plane_groups(source.x.shape),
                "columns": source.columns,
                "eps": source.eps,
            },
        )
        return values, scales

    def _require_fp8(self) -> None:
        if (gpu := gpu_of(self.recorder)).architecture < 89:
            raise UnsupportedError(f"fp8=True needs sm_89, and {gpu.name} is sm_{gpu.architecture}")
        if self.recorder.device in _probed:
            return
        # The probe takes this path itself.
        _probed.add(self.recorder.device)
        try:
            _probe(self.recorder.device)
        except BaseException:
            _probed.discard(self.recorder.device)
            raise


def _probe(device: Device) -> None:
    """Refuse a library or a GPU whose FP8 product is further from float32 than FP8 explains."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((24, 256), np.float32), rng.standard_normal((40, 256), np.float32)
    graph = ComputeGraph()
    graph.output("y", graph.mul_mat(graph.constant(x), graph.constant(w, "f16")))
    result, expected = device.compile(graph).run_sync().outputs["y"], x @ w.T
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not error <= _PROBE_LIMIT:
        raise DeviceError(
            f"a trial product in FP8 on {device.info.name} is {error:.1%} off, where FP8 explains "
            f"{_PROBE_LIMIT:.0%}; use fp8=False"
        )
