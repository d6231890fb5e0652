"""Chooses the kernel of a product with weights: the GEMV, the GEMM or the float32 tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trueno.kernels.lowering.products.gemv import launch_gemv, plan_gemv
from trueno.kernels.lowering.products.inputs import ProductInputs
from trueno.kernels.lowering.products.operands import Activations, Matrix, chosen_bytes
from trueno.kernels.lowering.products.shapes import ProductTile, Shapes
from trueno.kernels.lowering.products.tiled import TiledProduct, launch_tiled, with_addend
from trueno.kernels.lowering.strides import Strided
from trueno.runtime.buffer import pieces_of
from trueno.runtime.recorder import Recorder

_NO_BATCH = Strided((), {"x": (), "w": ()})
# x and gamma, or the values and the scales of an x in int8.
_ACTIVATION_BUFFERS = 2


class ProductKernels:
    def __init__(self, recorder: Recorder, shapes: Shapes) -> None:
        self.recorder, self.shapes = recorder, shapes
        self.inputs = ProductInputs(recorder, shapes.quantize_threads())

    def multiply(self, source: Activations, matrices: Sequence[Matrix]) -> None:
        """Products of one x, in as few launches as they allow."""
        if matrices[-1].epilogue.gated and not self.share_a_gemv(source, matrices):
            return self._multiply_with_stored_gate(source, *matrices)
        for together in self._by_launch(source, matrices):
            if len(together) > 1:
                self._gemv(source, together)
            else:
                for piece in together[0].pieces():
                    self.product(source, piece)

    def share_a_gemv(self, source: Activations, matrices: Sequence[Matrix]) -> bool:
        buffers = _ACTIVATION_BUFFERS + len(matrices)
        buffers += sum(len(matrix.epilogue.buffers("w")) for matrix in matrices)
        if matrices[0].routing:
            buffers += 1
        return (
            all(self._suits_gemv(source, matrix) for matrix in matrices)
            and all(len(pieces_of(matrix.weight)) == 1 for matrix in matrices)
            and len({self._meets_int8(source, matrix) for matrix in matrices}) == 1
            and buffers <= self.recorder.limits.buffers_per_kernel
        )

    def product(self, source: Activations, matrix: Matrix) -> None:
        """With weights that are one piece."""
        if source.tokens > 1 and not matrix.routing:
            matrix = replace(matrix, epilogue=with_addend(self.recorder, matrix.epilogue))
        is_exact = self.recorder.device.config.activations == "f32"
        if not source.columns:
            self._matmul(source, matrix)
        elif self._suits_gemv(source, matrix):
            self._gemv(source, [matrix])
        elif self._meets_int8(source, matrix):
            self.gemm(source, matrix, "int8")
        elif self.shapes.narrows(matrix) and not is_exact:
            self.gemm(source, matrix, matrix.weight.dtype)
        else:
            self._matmul(source, matrix)

    def gemm(self, source: Activations, matrix: Matrix, form: str) -> None:
        """`form` is the type that x is converted to: "int8", "f16" or "bf16"."""
        product = self.tiled_product(source, matrix, form, self.shapes.gemm(matrix))
        launch_tiled(self.shapes, product, matrix.epilogue)

    def tiled_product(
        self, source: Activations, matrix: Matrix, form: str, tile: ProductTile
    ) -> TiledProduct:
        """It launches what prepares the product's inputs."""
        x = self.inputs.converted(source, form)
        return TiledProduct(
            tile=tile,
            format=matrix.weight.dtype,
            rows=matrix.rows,
            columns=source.columns,
            tokens=self.inputs.token_tiles(source, matrix, tile.tokens),
            buffers={**x, "w": matrix.weight},
            params=matrix.params("w"),
            defines={},
            nbytes=chosen_bytes([matrix]),
        )

    def tokens_of_a_matrix(self, source: Activations, matrix: Matrix) -> float:
        """For experts, twice the mean, which few of them exceed."""
        routing = matrix.routing
        if not routing:
            return source.tokens
        return min(routing.tokens, 2 * routing.ids.size / routing.experts)

    def _multiply_with_stored_gate(self, source: Activations, gate: Matrix, up: Matrix) -> None:
        assert up.epilogue.out
        stored = self.recorder.scratch(up.epilogue.out.shape)
        self.multiply(source, [replace(gate, epilogue=replace(gate.epilogue, out=stored))])
        self.multiply(source, [replace(up, epilogue=up.epilogue.with_gate_in(stored))])

    def _by_launch(self, source: Activations, matrices: Sequence[Matrix]) -> list[list[Matrix]]:
        """Each matrix joins the first launch that can take it."""
        launches: list[list[Matrix]] = []
        for matrix in matrices:
            for launch in launches:
                if self.share_a_gemv(source, [*launch, matrix]):
                    launch.append(matrix)
                    break
            else:
                launches.append([matrix])
        return launches

    def _gemv(self, source: Activations, matrices: Sequence[Matrix]) -> None:
        if self.tokens_of_a_matrix(source, matrices[0]):
            in_int8 = self._meets_int8(source, matrices[0])
            plan = plan_gemv(self.shapes, source, matrices, in_int8)
            launch_gemv(self.recorder, self.inputs, source, matrices, plan)

    def _matmul(self, source: Activations, matrix: Matrix) -> None:
        tokens = math.ceil(self.tokens_of_a_matrix(source, matrix))
        tile = self.shapes.matmul(1, tokens, matrix.rows, packed=matrix.weight.dtype != "f32")
        product = self.tiled_product(source, matrix, "f32", tile)
        unbatched = replace(
            product,
            params={**product.params, **_NO_BATCH.params},
            defines={"RANK": _NO_BATCH.rank, "ALIGNED": matrix.has_whole_units},
        )
        launch_tiled(self.shapes, unbatched, matrix.epilogue)

    def _meets_int8(self, source: Activations, matrix: Matrix) -> bool:
        # For one token, emulating the dot product costs no more than making floats of the weights.
        pays = self.shapes.has_int8_dot() or self.tokens_of_a_matrix(source, matrix) < 2
        return matrix.is_quantized and self.recorder.device.config.activations == "int8" and pays

    def _suits_gemv(self, source: Activations, matrix: Matrix) -> bool:
        is_few = self.tokens_of_a_matrix(source, matrix) < self.shapes.gemm_from(matrix)
        return is_few and source.columns > 0 and matrix.has_whole_units
