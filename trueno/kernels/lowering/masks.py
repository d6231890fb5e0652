"""Where the entries of attention's mask lie. Every backend reads that from here."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trueno.kernels.lowering.strides import broadcast_strides
from trueno.quant.host import Shape


@dataclass(frozen=True)
class MaskLayout:
    """An entry is at starts[sequence] + head * head_step + query * query_step + key * key_step.

    A step is 0 along an axis on which the mask broadcasts.
    """

    starts: NDArray[np.int64]
    head_step: int
    query_step: int
    key_step: int

    @classmethod
    def of(cls, mask: Shape, scores: Shape) -> Self:
        """`scores` is (batch axes..., heads, queries, keys). Each batch item is a sequence."""
        *batch_steps, head_step, query_step, key_step = broadcast_strides(mask, scores)
        starts = np.zeros(1, np.int64)
        for size, step in zip(scores[:-3], batch_steps, strict=True):
            starts = np.add.outer(starts, np.arange(size) * step).ravel()
        return cls(starts, head_step, query_step, key_step)

    @property
    def params(self) -> dict[str, int]:
        return {
            "mask_head_step": self.head_step,
            "mask_query_step": self.query_step,
            "mask_key_step": self.key_step,
        }
