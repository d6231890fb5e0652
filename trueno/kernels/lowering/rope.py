"""Rotary embeddings."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div
from trueno.graph.cache import ROPE_POSITIONS, Rotary
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.attention import Rope
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.templates import Shader
from trueno.runtime.buffer import Buffer


def pair_turns(rotary: Rotary) -> NDArray[np.uint32]:
    """Each frequency in 2^-32 turns: a whole number, then the rest as a float.

    Integer overflow then reduces an angle to one turn exactly, at any position.
    """
    rest, whole = np.modf(np.array(rotary.frequencies) / (2 * math.pi) % 1 * 2**32)
    return np.stack([whole.astype(np.uint32), rest.astype(np.float32).view(np.uint32)], axis=1)


def head_turns(rotary: Rotary, head_dim: int) -> NDArray[np.uint32]:
    """For each value of a head: its frequency, the value that it pairs with, and its magnitude.

    The upper half of the word for the other value has the axis of the pair's angle.
    One kernel thus serves both styles, and heads that turn in part or not at all.
    """
    places, magnitudes = np.arange(head_dim), np.ones(head_dim, np.float32)
    table = np.zeros((head_dim, 4), np.uint32)
    for mine, other in (rotary.halves, rotary.halves[::-1]):
        table[mine, :2] = pair_turns(rotary)
        table[mine, 2] = places[other] + 2**16 * np.array(rotary.axis_of_pairs, np.intp)
        magnitudes[mine] = rotary.magnitude
    table[:, 3] = magnitudes.view(np.uint32)
    return table


class RopeLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Rope: self._rope}

    def _rope(self, node: TensorNode, out: Buffer, x: Buffer, positions: Buffer) -> None:
        head_dim = x.shape[-1] // node.operation.heads
        rotary = Rotary.from_theta(head_dim, node.operation.theta, node.operation.style)
        self.recorder.launch(
            Shader.of("rope", 256, NEOX=rotary.style == "neox"),
            ceil_div(x.size // 2, 256),
            {
                "x": x,
                "positions": positions,
                "turns": self.recorder.table(pair_turns(rotary)),
                "out": out,
                "fault": self.recorder.fault,
            },
            {
                "count": x.size // 2,
                "pairs": head_dim // 2,
                "heads": node.operation.heads,
                "position_count": positions.size,
                "position_limit": ROPE_POSITIONS,
                "check": self.recorder.check("rope: position", ROPE_POSITIONS),
            },
        )
