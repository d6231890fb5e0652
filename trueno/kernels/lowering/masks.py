"""Where the entries of attention's mask lie. Every backend reads that from here."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trueno.kernels.lowering.strides import broadcast_strides
from trueno.quant.host import Shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.recorder import Recorder


@dataclass(frozen=True)
class MaskLayout:
    """An entry is at starts[sequence] + head * head_step + query * query_step + key * key_step.

    A step is 0 along an axis on which the mask broadcasts.
    """

    batch: Shape
    batch_steps: tuple[int, ...]
    head_step: int
    query_step: int
    key_step: int

    @classmethod
    def of(cls, mask: Shape, scores: Shape) -> Self:
        """`scores` is (batch axes..., heads, queries, keys). Each batch item is a sequence."""
        *batch_steps, head_step, query_step, key_step = broadcast_strides(mask, scores)
        return cls(scores[:-3], tuple(batch_steps), head_step, query_step, key_step)

    def starts(self, recorder: Recorder) -> Buffer:
        return recorder.table_of(math.prod(self.batch), _starts, self.batch, self.batch_steps)

    @property
    def params(self) -> dict[str, int]:
        return {
            "mask_head_step": self.head_step,
            "mask_query_step": self.query_step,
            "mask_key_step": self.key_step,
        }


def _starts(batch: Shape, steps: tuple[int, ...]) -> NDArray[np.int32]:
    """Each is an unsigned word."""
    starts = np.zeros(1, np.int64)
    for size, step in zip(batch, steps, strict=True):
        starts = np.add.outer(starts, np.arange(size) * step).ravel()
    return starts.astype(np.uint32).view(np.int32)
