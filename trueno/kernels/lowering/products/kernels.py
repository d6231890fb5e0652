"""Launches the product kernels: the choice between GEMV, GEMM and the float32 tiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trueno.core.numbers import ceil_div
from trueno.graph.ops.experts import MOST_EXPERTS
from trueno.kernels.lowering.products.operands import Activations, Buffers, Epilogue, Matrix, Term
from trueno.kernels.lowering.products.shapes import Shapes, Tile
from trueno.kernels.lowering.rows import rms_norm
from trueno.kernels.lowering.strides import Strided
from trueno.kernels.templates import Shader
from trueno.quant.layout import GROUP
from trueno.runtime.buffer import Buffer, pieces_of
from trueno.runtime.recorder import Recorder

#: The most tokens that one pass of a GEMV over the weights serves.
GEMV_TOKENS = 8
#: Bytes of a group of int8 activations: its values, its scale, and its scaled sum.
INT8_GROUP_BYTES = GROUP + 8
# The fewest columns of a part of a split product. Networks in float32 have many small products,
# which cannot each afford another launch.
_LEAST_SPAN, _LEAST_F32_SPAN = 256, 1536
_NO_BATCH = Strided((), {"x": (), "w": ()})


@dataclass(frozen=True)
class TokenTiles:
    """How a launch finds the tokens of each of its `count` tiles. See include/tokens."""

    count: int
    params: dict[str, int]
    experts: str | None = None
    plan: Buffer | None = None


class Work(NamedTuple):
    """A launch of a tiled kernel, but for its epilogue and the split of its columns."""

    name: str
    tile: Tile
    #: The format of the right operand.
    format: str
    rows: int
    columns: int
    tokens: TokenTiles
    buffers: Buffers
    params: Mapping[str, int]
    defines: Mapping[str, object]
    batches: int = 1
    nbytes: int | None = None


def dense_tiles(tokens: int, tile_tokens: int) -> TokenTiles:
    count = ceil_div(tokens, tile_tokens)
    return TokenTiles(count, {"tokens": tokens, "token_tiles": count})


class ProductKernels:
    """A buffer is written once in a recording, so what is made of it serves every later reader."""

    def __init__(self, recorder: Recorder, shapes: Shapes) -> None:
        self.recorder, self.shapes = recorder, shapes
        self._forms: dict[tuple[Activations, str], Buffers] = {}
        self._plans: dict[tuple[Buffer, int, int], Buffer] = {}

    def multiply(self, source: Activations, matrices: Sequence[Matrix]) -> None:
        """Products of one x, in as few launches as they allow."""
        if matrices[-1].epilogue.gated and not self.share_a_gemv(source, matrices):
            first, second = matrices
            assert second.epilogue.out
            gate = self.recorder.scratch(second.epilogue.out.shape)
            self.multiply(source, [replace(first, epilogue=replace(first.epilogue, out=gate))])
            matrices = [replace(second, epilogue=second.epilogue.with_gate_in(gate))]
        launches: list[list[Matrix]] = []
        for matrix in matrices:
            sharing = (x for x in launches if self.share_a_gemv(source, [*x, matrix]))
            if shared := next(sharing, None):
                shared.append(matrix)
            else:
                launches.append([matrix])
        for shared in launches:
            if len(shared) > 1:
                self._gemv(source, shared)
            else:
                for piece in shared[0].pieces():
                    self.product(source, piece)

    def share_a_gemv(self, source: Activations, matrices: Sequence[Matrix]) -> bool:
        buffers = 2 + sum(1 + len(matrix.epilogue.buffers("w")) for matrix in matrices)
        return (
            all(self._suits_gemv(source, m) and len(pieces_of(m.weight)) == 1 for m in matrices)
            and len({self._meets_int8(source, matrix) for matrix in matrices}) == 1
            and buffers + bool(matrices[0].routing) <= self.recorder.limits.buffers_per_kernel
        )

    def product(self, source: Activations, matrix: Matrix) -> None:
        """With weights that are one piece."""
        if source.tokens > 1 and not matrix.routing:
            matrix = replace(matrix, epilogue=self._with_addend(matrix.epilogue))
        if self._suits_gemv(source, matrix):
            return self._gemv(source, [matrix])
        buffers: Buffers
        defines: dict[str, object] = {}
        params, form = matrix.params("w"), "int8" if self._meets_int8(source, matrix) else None
        if self.shapes.narrows(matrix) and self.recorder.device.config.activations != "f32":
            form = matrix.weight.dtype
        if form and source.columns:
            name, tile, buffers = "gemm", self.shapes.gemm(matrix), self._prepared(source, form)
        else:
            name, buffers = "matmul", self._prepared(source, "f32")
            tokens = math.ceil(self._tokens_of_a_matrix(source, matrix))
            tile = self.shapes.matmul(1, tokens, matrix.rows, matrix.weight.dtype != "f32")
            params |= _NO_BATCH.params
            defines = {"RANK": _NO_BATCH.rank, "ALIGNED": matrix.has_whole_units}
        work = Work(
            name,
            tile,
            matrix.weight.dtype,
            matrix.rows,
            source.columns,
            self._token_tiles(source, matrix, tile.tokens),
            {**buffers, "w": matrix.weight},
            params,
            defines,
            nbytes=_chosen_bytes([matrix]),
        )
        self.tiled(work, matrix.epilogue)

    def tiled(self, work: Work, epilogue: Epilogue) -> None:
        """Splits the columns where the tiles are too few to fill the device."""
        tile, tokens = work.tile, work.tokens
        workgroups = work.batches * tokens.count * ceil_div(work.rows, tile.rows)
        if not workgroups:
            return
        least = _LEAST_F32_SPAN if work.format in ("f32", "plain", "image") else _LEAST_SPAN
        span = self.shapes.span(workgroups, work.columns, tile.step, least)
        # Each expert has its own addend, which only the product's kernel can find.
        span = max(1, work.columns) if tokens.experts else span
        splits, first = max(1, ceil_div(work.columns, span)), epilogue
        if splits > 1:
            partial = self.recorder.scratch(
                (work.batches * tokens.params["tokens"], splits, work.rows)
            )
            first = self._with_addend(Epilogue(partial, work.rows))
        self.recorder.launch(
            Shader.of(
                work.name,
                tile.threads,
                MATRIX=("w", work.format, first.signature),
                EXPERTS=tokens.experts,
                **tile.defines,
                **work.defines,
            ),
            workgroups * splits,
            {**work.buffers, **first.buffers("w"), "plan": tokens.plan},
            {
                **work.params,
                **tokens.params,
                **first.params("w"),
                "columns": work.columns,
                "splits": splits,
                "span": span,
            },
            iterations=(3 if work.name == "gemm" else 1) * ceil_div(span, tile.step) + 1,
            nbytes=work.nbytes,
        )
        if splits > 1:
            self.finish(partial, epilogue)

    def finish(
        self, partial: Buffer, epilogue: Epilogue, chosen: tuple[Buffer, Buffer, int] | None = None
    ) -> None:
        """Adds up `partial` (tokens, parts, rows). `chosen` is ids, their weights, and the number
        of experts."""
        tokens, parts, rows = partial.shape
        buffers: Buffers = {"partial": partial, **epilogue.buffers("w")}
        params = {"tokens": tokens, "parts": parts, "w_rows": rows, "w_plane": 0}
        if chosen:
            ids, shares, experts = chosen
            buffers |= {"ids": ids, "shares": shares, "fault": self.recorder.fault}
            params |= {"experts": experts, "check": self.recorder.check("experts: id", experts)}
        self.recorder.launch(
            Shader.of("finish", 256, MATRIX=("w", None, epilogue.signature), WEIGHTED=bool(chosen)),
            ceil_div(tokens * rows, 256),
            buffers,
            params | epilogue.params("w"),
            iterations=parts,
        )

    def _with_addend(self, epilogue: Epilogue) -> Epilogue:
        """With a zero if it has none, so that one kernel serves a bias, a residual or neither."""
        return epilogue if epilogue.addend else replace(epilogue, addend=self.recorder.once(_zero))

    def _meets_int8(self, source: Activations, matrix: Matrix) -> bool:
        # For one token, emulating the dot product costs no more than making floats of the weights.
        pays = self.shapes.has_int8_dot() or self._tokens_of_a_matrix(source, matrix) < 2
        return matrix.is_quantized and self.recorder.device.config.activations == "int8" and pays

    def _tokens_of_a_matrix(self, source: Activations, matrix: Matrix) -> float:
        """For experts, twice the mean, which few of them exceed."""
        if not (routing := matrix.routing):
            return source.tokens
        return min(math.prod(routing.ids.shape[:-1]), 2 * routing.ids.size / routing.experts)

    def _suits_gemv(self, source: Activations, matrix: Matrix) -> bool:
        few = self._tokens_of_a_matrix(source, matrix) < self.shapes.gemm_from(matrix)
        return few and source.columns > 0 and matrix.has_whole_units

    def _gemv(self, source: Activations, matrices: Sequence[Matrix]) -> None:
        tiles, columns, routing = self.shapes.tiles, source.columns, matrices[0].routing
        gated = matrices[-1].epilogue.gated
        count = math.prod(routing.ids.shape[:-1]) if routing else source.tokens
        # All other numbers of tokens share a kernel.
        tokens = count if count <= (1 if routing else max(1, tiles.inline_tokens)) else GEMV_TOKENS
        if not count:
            return
        passes = self._token_tiles(source, matrices[0], tokens)
        at_once = passes.count if passes.experts == "each" else 1
        units = columns // min(matrix.unit for matrix in matrices)
        shape = self.shapes.gemv(units, tokens, at_once * sum(m.rows for m in matrices[gated:]))

        form, buffers = "f32", Buffers(x=source.x, gamma=source.gamma)
        if self._meets_int8(source, matrices[0]):
            room = self.recorder.limits.shared_bytes - shape.shared_bytes - 8 * shape.threads
            fits = tokens * columns // GROUP * INT8_GROUP_BYTES <= room
            form = "inline" if tokens <= tiles.inline_tokens and fits else "int8"
        if form == "int8":
            buffers = dict(self._prepared(source, form))
        norm = buffers.get("gamma") is not None

        named = {f"w{number}": matrix for number, matrix in enumerate(matrices)}
        params: dict[str, int | float] = {"columns": columns, "eps": source.eps, **passes.params}
        tile_rows, tile_count = shape.threads // shape.lanes * shape.rows, 0
        for name, matrix in named.items():
            tile_count = (0 if gated else tile_count) + ceil_div(matrix.rows, tile_rows)
            buffers |= {name: matrix.weight, **matrix.epilogue.buffers(name)}
            params |= matrix.params(name) | matrix.epilogue.params(name)
            params[f"{name}_tiles_end"] = tile_count
        # A workgroup that first prepares the activations spreads that cost over several tiles.
        most_groups = ceil_div(min(tiles.gemv_groups, shape.resident_groups), at_once)
        loops = form == "inline" or norm or shape.always_loops
        turns = ceil_div(tile_count, most_groups) if loops else 1
        steps = ceil_div(units, shape.lanes) * (11 if form == "f32" else 2) * (1 + gated) + 4
        turns = max(1, min(turns, 2**15 // steps))
        params["row_groups"] = row_groups = ceil_div(tile_count, turns)
        kernel = Shader.of(
            "gemv",
            shape.threads,
            MATRICES=tuple((n, m.weight.dtype, m.epilogue.signature) for n, m in named.items()),
            GATED=gated,
            EXPERTS=passes.experts,
            NORM=norm,
            ACTIVATIONS=form,
            COLUMNS=columns if tokens < GEMV_TOKENS or shape.fixes_columns else None,
            TOKENS=tokens,
            LANES=shape.lanes,
            ROWS=shape.rows,
            RUN=tiles.gemv_run,
        )
        self.recorder.launch(
            kernel,
            row_groups * passes.count,
            {**buffers, "plan": passes.plan},
            params,
            iterations=turns * steps + tokens * ceil_div(columns, 2 * shape.threads),
            nbytes=_chosen_bytes(matrices),
        )

    def _token_tiles(self, source: Activations, matrix: Matrix, tile_tokens: int) -> TokenTiles:
        if not (routing := matrix.routing):
            return dense_tiles(source.tokens, tile_tokens)
        ids, experts = routing.ids, routing.experts
        # Each expert that has any tokens may leave one tile almost empty.
        count = (ids.size + min(ids.size, experts) * (tile_tokens - 1)) // tile_tokens
        params = {
            "tokens": ids.size,
            "token_tiles": count,
            "choices": routing.choices,
            "first_expert": matrix.first_expert,
            "experts": matrix.weight.shape[0],
        }
        if tile_tokens == 1:
            return TokenTiles(count, params, "each", ids)
        if (key := (ids, experts, tile_tokens)) not in self._plans:
            self._plans[key] = self.recorder.scratch((3 * count + ids.size,), "i32")
            self.recorder.launch(
                Shader.of("group_experts", 256, MOST_EXPERTS=MOST_EXPERTS),
                1,
                {"ids": ids, "plan": self._plans[key]},
                {"slots": ids.size, "experts": experts, "tile_tokens": tile_tokens, "tiles": count},
                iterations=count + ids.size // 128 + 512,
            )
        return TokenTiles(count, params, "grouped", self._plans[key])

    def _prepared(self, source: Activations, form: str) -> Buffers:
        """x after its norm, as "int8", "f16", "bf16" or "f32"."""
        if (source, form) not in self._forms:
            self._forms[source, form] = self._prepare(source, form)
        return self._forms[source, form]

    def _prepare(self, source: Activations, form: str) -> Buffers:
        recorder, x, gamma = self.recorder, source.x, source.gamma
        if form == "f32":
            if gamma:
                rms_norm(recorder, x := recorder.scratch(x.shape), source.x, gamma, source.eps)
            return {"x": x}
        threads = self.shapes.quantize_threads()
        if form == "int8":
            kernel = Shader.of("quantize", threads, NORM=gamma is not None)
            words, scales = x.size // 4, x.size // GROUP * 2
        else:
            kernel = Shader.of("narrow", threads, NORM=gamma is not None, FORMAT=form)
            words, scales = x.size // 2, source.tokens
        made: Buffers = {
            "x_values": recorder.scratch((words,), "i32"),
            "x_scales": recorder.scratch((scales,)),
        }
        recorder.launch(
            kernel,
            source.tokens,
            {"x": x, "gamma": gamma, **made},
            {"columns": source.columns, "eps": source.eps},
            iterations=ceil_div(source.columns, 2 * threads),
        )
        return made


def _zero(recorder: Recorder) -> Term:
    return Term(recorder.device.upload([-0.0]), 1, 1)


def _chosen_bytes(matrices: Sequence[Matrix]) -> int | None:
    """The most that a product with experts must read of them."""
    if not (routing := matrices[0].routing):
        return None
    chosen = min(routing.ids.size, routing.experts)
    return sum(matrix.weight.nbytes for matrix in matrices) * chosen // routing.experts
