"""Launches the kernels for many tokens, `gemm` and `matmul`, and `finish`, which adds up parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from trueno.core.numbers import ceil_div
from trueno.kernels.lowering.epilogue import Epilogue, Term
from trueno.kernels.lowering.products.inputs import TokenTiles
from trueno.kernels.lowering.products.operands import Buffers
from trueno.kernels.lowering.products.shapes import ProductTile, Shapes
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder

# The fewest columns of a part of a split product. Networks in float32 have many small products,
# which cannot each afford another launch.
_LEAST_SPAN, _LEAST_F32_SPAN = 256, 1536
_FINISH_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class TiledProduct:
    """A launch, but for its epilogue and the split of its columns. Its right operand is "w"."""

    tile: ProductTile
    #: Of the right operand: a weight format, "plain" or "image".
    format: str
    rows: int
    columns: int
    tokens: TokenTiles
    buffers: Buffers
    params: Mapping[str, int]
    defines: Mapping[str, object]
    batches: int = 1
    nbytes: int | None = None


class ExpertShares(NamedTuple):
    """Each token's choices among `experts`, and the share of its result that each gives."""

    ids: Buffer
    shares: Buffer
    experts: int


def launch_tiled(shapes: Shapes, product: TiledProduct, epilogue: Epilogue) -> None:
    """Splits the columns where the tiles are too few to fill the device."""
    recorder, tile, tokens = shapes.recorder, product.tile, product.tokens
    workgroups = product.batches * tokens.count * ceil_div(product.rows, tile.rows)
    if not workgroups:
        return
    span = _span(shapes, product, workgroups)
    splits = ceil_div(product.columns, span)
    if splits <= 1:
        return _launch(recorder, product, epilogue, workgroups, 1, span)
    partial = recorder.scratch((product.batches * tokens.params["tokens"], splits, product.rows))
    to_partial = with_addend(recorder, Epilogue(partial, product.rows))
    _launch(recorder, product, to_partial, workgroups, splits, span)
    finish(recorder, partial, epilogue)


def _span(shapes: Shapes, product: TiledProduct, workgroups: int) -> int:
    if product.tokens.experts:
        # Each expert has its own addend, which only the product's kernel can find.
        return max(1, product.columns)
    least = _LEAST_F32_SPAN if product.format in ("f32", "plain", "image") else _LEAST_SPAN
    return shapes.span(workgroups, product.columns, product.tile.step, least)


def _launch(
    recorder: Recorder,
    product: TiledProduct,
    epilogue: Epilogue,
    workgroups: int,
    splits: int,
    span: int,
) -> None:
    tile, tokens = product.tile, product.tokens
    kernel = Shader.of(
        tile.kernel,
        tile.threads,
        FORMAT=product.format,
        EPILOGUE=epilogue.form,
        EXPERTS=tokens.experts,
        **tile.defines,
        **product.defines,
    )
    recorder.launch(
        kernel,
        workgroups * splits,
        {**product.buffers, **epilogue.buffers("w"), "plan": tokens.plan},
        {
            **product.params,
            **tokens.params,
            **epilogue.params("w"),
            "columns": product.columns,
            "splits": splits,
            "span": span,
        },
        iterations=tile.iterations_per_step * ceil_div(span, tile.step) + 1,
        nbytes=product.nbytes,
    )


def finish(
    recorder: Recorder, partial: Buffer, epilogue: Epilogue, chosen: ExpertShares | None = None
) -> None:
    """Adds up `partial`, which is (tokens, parts, rows), and applies the epilogue."""
    tokens, parts, rows = partial.shape
    buffers = {"partial": partial, **epilogue.buffers("w")}
    params = {"tokens": tokens, "parts": parts, "w_rows": rows, **epilogue.params("w")}
    if chosen:
        buffers |= {"ids": chosen.ids, "shares": chosen.shares, "fault": recorder.fault}
        params["experts"] = chosen.experts
        params["check"] = recorder.check("experts: id", chosen.experts)
    kernel = Shader.of(
        "finish", _FINISH_THREADS, EPILOGUE=epilogue.form, EXPERTS=None, WEIGHTED=bool(chosen)
    )
    grid = ceil_div(tokens * rows, _FINISH_THREADS)
    recorder.launch(kernel, grid, buffers, params, iterations=parts)


def with_addend(recorder: Recorder, epilogue: Epilogue) -> Epilogue:
    """With a zero if it has none, so that one kernel serves a bias, a residual or neither."""
    return epilogue if epilogue.addend else replace(epilogue, addend=recorder.once(_zero))


def _zero(recorder: Recorder) -> Term:
    # Adding this one leaves the sign of a zero as it is.
    return Term(recorder.device.upload([-0.0]), period=1, width=1)
