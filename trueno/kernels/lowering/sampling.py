"""`sample`: one launch edits the logits across the whole chip, and one draws, a workgroup a row."""

from collections.abc import Mapping
from math import isqrt

from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops import sampling
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer

_CELLS, _DRAW_THREADS = 64, 256
_CONSTANTS = ("DRAWN", "NOT_FINITE", "NOTHING_ALLOWED", "MOST_LOGPROBS", "LARGEST", "NOISE_SPAN")


class SamplingLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {sampling.Sample: self._sample}

    def _sample(self, node: TensorNode, out: tuple[Buffer, ...], *inputs: Buffer) -> None:
        logits, settings, edits, masks, fed = inputs
        rows, columns = logits.shape
        tiles = ceil_div(columns, sampling.TILE)
        scores = self.recorder.scratch((rows, tiles * sampling.TILE))
        peaks = self.recorder.scratch((rows, tiles * _CELLS))
        shared = {"logits": logits, "settings": settings, "scores": scores, "peaks": peaks}
        params = {"columns": columns, "tiles": tiles}
        constants = {name: getattr(sampling, name) for name in _CONSTANTS}
        self.recorder.launch(
            Shader.of("sample_scores", _CELLS, **constants),
            rows * tiles,
            shared | {"edits": edits, "masks": masks, "fed": fed},
            params,
            nbytes=2 * logits.nbytes,
        )
        self.recorder.launch(
            Shader.of("sample_draw", _DRAW_THREADS, **constants),
            rows,
            shared | dict(zip(("picks", "ranked", "logprobs"), out, strict=True)),
            params | {"side": isqrt(_DRAW_THREADS)},
            # At worst some 80 surveys, each of 9 iterations a cell.
            iterations=80 * 9 * ceil_div(tiles * _CELLS, _DRAW_THREADS),
            nbytes=peaks.nbytes,
        )
