"""Matrix products and lookups: the choice between GEMV, int8 GEMM and the float32 tiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.products import GetRows, Matmul, MulMat
from trueno.graph.passes.products import products_of
from trueno.graph.rules import broadcast
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.rows import rms_norm
from trueno.kernels.lowering.strides import Strided, broadcast_strides
from trueno.kernels.templates import Shader
from trueno.kernels.tiles import tiles_of
from trueno.quant.formats import FORMATS
from trueno.quant.layout import GROUP, plane_groups
from trueno.runtime.buffer import Buffer, parts_of, pieces_of
from trueno.runtime.recorder import Recorder

#: The most tokens that one pass of a GEMV over the weights serves.
GEMV_TOKENS = 8
#: Bytes of a group of int8 activations: its values, its scale, and its scaled sum.
INT8_GROUP_BYTES = GROUP + 8
_TILE_THREADS, _TILE_COLUMNS, _TILE_DEPTH = 256, 64, 16

Operands = dict[str, Buffer | None]


@dataclass(frozen=True)
class Activations:
    """The x of a product, and the RMS norm that is still to be applied to it."""

    x: Buffer
    gamma: Buffer | None = None
    eps: float = 0.0

    @property
    def columns(self) -> int:
        return self.x.shape[-1]

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])


@dataclass(frozen=True)
class Matrix:
    """Weights, and their epilogue: out = silu(gate) * (x @ weight.T + bias) + residual."""

    weight: Buffer
    #: None for a gate whose values stay in registers.
    out: Buffer | None
    bias: Buffer | None = None
    residual: Buffer | None = None
    gate: Buffer | None = None
    #: The column of `out` that the first row of `weight` gives.
    first_row: int = 0

    @property
    def rows(self) -> int:
        return self.weight.shape[0]

    @property
    def is_quantized(self) -> bool:
        return FORMATS[self.weight.dtype].is_quantized

    def buffers(self, name: str) -> Operands:
        extras = {"out": self.out, "bias": self.bias, "residual": self.residual, "gate": self.gate}
        return {name: self.weight, **{f"{name}_{key}": x for key, x in extras.items() if x}}

    def params(self, name: str) -> dict[str, int]:
        return {
            f"{name}_rows": self.rows,
            f"{name}_first": self.first_row,
            f"{name}_stride": self.out.shape[-1] if self.out else 0,
            f"{name}_plane": plane_groups(self.weight.shape),
        }

    def signature(self, name: str) -> tuple[str, str, tuple[str, ...]]:
        """For the template: the name, the format, and which of the other buffers there are."""
        present = [key.removeprefix(f"{name}_") for key in self.buffers(name) if key != name]
        return name, self.weight.dtype, tuple(present)


@dataclass(frozen=True)
class GemvShape:
    threads: int
    lanes: int
    rows: int
    #: Shared memory that it needs besides its activations.
    shared_bytes: int = 0
    #: The most workgroups that the device runs at once, where that is known.
    resident_groups: int = 2**31
    #: Whether a workgroup takes several tiles even if it has no activations to prepare.
    always_loops: bool = False


class ProductLowering(Part):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # A buffer is written once in a recording, so its int8 form serves every later reader.
        self._int8_forms: dict[Activations, Operands] = {}

    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {MulMat: self._mul_mat, Matmul: self._matmul, GetRows: self._get_rows}

    def _mul_mat(self, node: TensorNode, out: Buffer, x: Buffer, weight: Buffer) -> None:
        fused = products_of(node)
        source = Activations(x)
        if fused.norm:
            source = Activations(x, self.recorder.buffer(fused.norm.gamma), fused.norm.eps)
        matrices = [
            Matrix(
                self.recorder.buffer(product.weight) if number else weight,
                out if product.result == node.index else self.recorder.values.get(product.result),
                None if product.bias is None else self.recorder.buffer(product.bias),
                None if product.residual is None else self.recorder.buffer(product.residual),
            )
            for number, product in enumerate(fused.products)
        ]
        if len(matrices) > 1 and self.share_a_gemv(source, matrices):
            if fused.gated:
                matrices[0] = replace(matrices[0], out=None)
            return self._gemv(source, matrices, fused.gated)
        if fused.gated:
            gate = self.recorder.scratch(out.shape)
            matrices = [replace(matrices[0], out=gate), replace(matrices[1], gate=gate)]
        for matrix in matrices:
            for first_row, part in parts_of(matrix.weight):
                self.product(source, replace(matrix, weight=part, first_row=first_row))

    def _matmul(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        tokens, depth = (1, *a.shape)[-2:]
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        if not b.shape[:-2]:
            tokens, batch = tokens * math.prod(batch), ()
        strides = {
            name: [step * size for step in broadcast_strides(x.shape[:-2], batch)][: len(batch)]
            for name, x, size in (("x", a, tokens * depth), ("b", b, depth * columns))
        }
        walk = Strided(batch, strides)
        self._float_tiles(
            (math.prod(batch), tokens, columns, depth),
            {"x": a, "b": b, "out": out},
            walk.params,
            MATRIX=None,
            RANK=walk.rank,
            ALIGNED=depth % 4 == 0 and columns % 4 == 0,
        )

    def _get_rows(self, node: TensorNode, out: Buffer, weight: Buffer, ids: Buffer) -> None:
        rows, columns = weight.shape
        quads = ceil_div(columns, 4)
        for first_row, part in parts_of(weight):
            self.recorder.launch(
                Shader.of("get_rows", 256, FORMAT=weight.dtype, ALIGNED=_whole_units(weight)),
                ceil_div(ids.size * quads, 256),
                {"w": part, "ids": ids, "out": out, "fault": self.recorder.fault},
                {
                    **Matrix(part, out, first_row=first_row).params("w"),
                    "count": ids.size,
                    "columns": columns,
                    "all_rows": rows,
                    "check": self.recorder.check("get_rows: id", rows),
                },
                nbytes=out.nbytes + part.nbytes * ids.size // rows,
            )

    def product(self, source: Activations, matrix: Matrix) -> None:
        if self._suits_gemv(source, matrix):
            self._gemv(source, [matrix], gated=False)
        elif self._meets_int8(matrix) and source.columns:
            self._gemm(source, matrix)
        else:
            x = source.x
            if source.gamma:
                x = self.recorder.scratch(x.shape)
                rms_norm(self.recorder, x, source.x, source.gamma, source.eps)
            self._float_tiles(
                (1, source.tokens, matrix.rows, source.columns),
                {"x": x, **matrix.buffers("w")},
                matrix.params("w"),
                MATRIX=matrix.signature("w"),
                ALIGNED=_whole_units(matrix.weight),
            )

    def _meets_int8(self, matrix: Matrix) -> bool:
        return matrix.is_quantized and self.recorder.device.config.activations == "int8"

    def _suits_gemv(self, source: Activations, matrix: Matrix) -> bool:
        few = source.tokens < tiles_of(self.recorder.device).gemm_from
        return few and source.columns > 0 and _whole_units(matrix.weight)

    def share_a_gemv(self, source: Activations, matrices: Sequence[Matrix]) -> bool:
        buffers = 2 + sum(len(matrix.buffers("w")) for matrix in matrices)
        return (
            all(self._suits_gemv(source, m) and len(pieces_of(m.weight)) == 1 for m in matrices)
            and len({self._meets_int8(matrix) for matrix in matrices}) == 1
            and buffers <= self.recorder.limits.buffers_per_kernel
        )

    def gemv_shape(
        self, units: int, tokens: int, matrices: Sequence[Matrix], gated: bool
    ) -> GemvShape:
        """`units` is the number of 16-byte loads, or of groups, in a row."""
        tiles = tiles_of(self.recorder.device)
        lanes = min(tiles.gemv_lanes, tiles.gemv_threads)
        while lanes > 8 and lanes * tiles.gemv_run * 2 > units:
            lanes //= 2
        # A workgroup keeps the same number of rows when fewer lanes share each.
        rows = max(1, tiles.gemv_rows * lanes // min(tiles.gemv_lanes, tiles.gemv_threads))
        if lanes == 1:
            # A thread that reads whole rows alone is fastest on a long run of them.
            return GemvShape(tiles.gemv_threads, lanes, rows, always_loops=True)
        # Lanes add up their sums in shared memory, in rows that are padded against bank conflicts.
        row_bytes = 4 * tokens * (lanes + 1) * tiles.gemv_threads // lanes
        rows = max(1, min(rows, self.recorder.limits.shared_bytes // 2 // row_bytes))
        return GemvShape(tiles.gemv_threads, lanes, rows, rows * row_bytes)

    def _gemv(self, source: Activations, matrices: Sequence[Matrix], gated: bool) -> None:
        tiles, columns = tiles_of(self.recorder.device), source.columns
        tokens = min(source.tokens, GEMV_TOKENS)
        units = columns // min(_unit(matrix.weight) for matrix in matrices)
        shape = self.gemv_shape(units, tokens, matrices, gated)

        form, buffers = "f32", Operands(x=source.x, gamma=source.gamma)
        if self._meets_int8(matrices[0]):
            room = self.recorder.limits.shared_bytes - shape.shared_bytes - 8 * shape.threads
            fits = tokens * columns // GROUP * INT8_GROUP_BYTES <= room
            form = "inline" if source.tokens <= tiles.inline_tokens and fits else "int8"
        if form == "int8":
            buffers = dict(self._as_int8(source))
        norm = buffers.get("gamma") is not None

        names = [f"w{number}" for number in range(len(matrices))]
        params: dict[str, int | float] = {"tokens": source.tokens, "eps": source.eps}
        tile_rows, tile_count = shape.threads // shape.lanes * shape.rows, 0
        for name, matrix in zip(names, matrices, strict=True):
            tile_count = (0 if gated else tile_count) + ceil_div(matrix.rows, tile_rows)
            buffers |= matrix.buffers(name)
            params |= matrix.params(name) | {f"{name}_tiles_end": tile_count}
        # A workgroup that first prepares the activations spreads that cost over several tiles.
        most_groups = min(tiles.gemv_groups, shape.resident_groups)
        loops = form == "inline" or norm or shape.always_loops
        turns = ceil_div(tile_count, most_groups) if loops else 1
        steps = ceil_div(units, shape.lanes) * (11 if form == "f32" else 2) * (1 + gated) + 4
        turns = min(turns, max(1, 2**15 // steps))
        params["row_groups"] = row_groups = ceil_div(tile_count, turns)
        kernel = Shader.of(
            "gemv",
            shape.threads,
            MATRICES=tuple(m.signature(name) for name, m in zip(names, matrices, strict=True)),
            GATED=gated,
            NORM=norm,
            ACTIVATIONS=form,
            COLUMNS=columns,
            TOKENS=tokens,
            LANES=shape.lanes,
            ROWS=shape.rows,
            RUN=tiles.gemv_run,
        )
        preparation = tokens * ceil_div(columns, 2 * shape.threads)
        grid = row_groups * ceil_div(source.tokens, tokens)
        self.recorder.launch(kernel, grid, buffers, params, iterations=turns * steps + preparation)

    def gemm_tile(self, tokens: int, rows: int) -> tuple[int, int, dict[str, int]]:
        """The tokens and rows of a workgroup's tile, and the template parameters that give it."""
        thread_tokens = tiles_of(self.recorder.device).gemm_tokens if tokens > 32 else 2
        return 16 * thread_tokens, _TILE_COLUMNS, {"TOKENS": thread_tokens}

    def float_tile(self, batches: int, tokens: int, rows: int) -> tuple[int, int]:
        """The tokens and rows of a workgroup's tile."""
        return 64 if tokens > 16 else 16, _TILE_COLUMNS

    def _gemm(self, source: Activations, matrix: Matrix) -> None:
        tile_tokens, tile_rows, defines = self.gemm_tile(source.tokens, matrix.rows)
        self.recorder.launch(
            Shader.of("gemm", _TILE_THREADS, MATRIX=matrix.signature("w"), **defines),
            ceil_div(source.tokens, tile_tokens) * ceil_div(matrix.rows, tile_rows),
            self._as_int8(source) | matrix.buffers("w"),
            {"tokens": source.tokens, "columns": source.columns, **matrix.params("w")},
            iterations=2 * source.columns // GROUP,
        )

    def quantize_threads(self, columns: int) -> int:
        """A thread for each group of a token, as far as a workgroup goes."""
        return next((count for count in (32, 64, 128) if count * GROUP >= columns), 256)

    def _as_int8(self, source: Activations) -> Operands:
        if source not in self._int8_forms:
            groups, threads = source.x.size // GROUP, self.quantize_threads(source.columns)
            self._int8_forms[source] = {
                "x_values": self.recorder.scratch((groups, GROUP // 4), "i32"),
                "x_scales": self.recorder.scratch((groups, 2)),
            }
            self.recorder.launch(
                Shader.of("quantize", threads, NORM=source.gamma is not None),
                source.tokens,
                {"x": source.x, "gamma": source.gamma, **self._int8_forms[source]},
                {"columns": source.columns, "eps": source.eps},
                iterations=ceil_div(source.columns, 2 * threads),
            )
        return self._int8_forms[source]

    def _float_tiles(
        self,
        sizes: tuple[int, int, int, int],
        buffers: Operands,
        params: dict[str, int],
        **defines: object,
    ) -> None:
        batches, tokens, rows, depth = sizes
        tile_tokens, tile_rows = self.float_tile(batches, tokens, rows)
        self.recorder.launch(
            Shader.of("matmul", _TILE_THREADS, TOKENS=tile_tokens // 16, **defines),
            batches * ceil_div(tokens, tile_tokens) * ceil_div(rows, tile_rows),
            buffers,
            {"tokens": tokens, "rows": rows, "columns": depth, **params},
            iterations=ceil_div(depth, _TILE_DEPTH) + 1,
        )


def _unit(weight: Buffer) -> int:
    """The weights that a thread decodes at once: a group, or 16 bytes of floats."""
    form = FORMATS[weight.dtype]
    return GROUP if form.is_quantized else 16 // form.block_bytes


def _whole_units(weight: Buffer) -> bool:
    return weight.shape[-1] % _unit(weight) == 0
