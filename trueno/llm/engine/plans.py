"""What the runners of decoders, draft heads and encoders share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.llm.engine.pages import pages_for
from trueno.runtime.buffer import Buffer, memory_of
from trueno.runtime.device import Device
from trueno.runtime.driver import Copy
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan

TOKEN_BYTES = 4


class StepShape(NamedTuple):
    """What tells one plan from another. The counts are powers of two."""

    rows: int
    #: The most draws, and so the most chunks. None if each row is a chunk, and is followed by one.
    draws: int | None = None
    keeps_logits: bool = False
    #: Whether the recurrent state can be cut back afterwards.
    has_rollback: bool = False

    @property
    def chunks(self) -> int:
        return self.draws or self.rows


class PlanSizes(NamedTuple):
    """What all plans of a model have room for. Each doubles when a step needs more."""

    #: The tokens of the longest sequence.
    reach: int
    #: The tokens that have a penalty or a bias, on average over a step's sequences.
    edits_per_row: int

    @property
    def pages(self) -> int:
        return pages_for(self.reach)


class Planner:
    """Makes the plans of one model. They never run at once, so they share their temporaries."""

    def __init__(self, device: Device) -> None:
        self._device, self._scratch = device, ScratchPool()

    def plan(self, g: ComputeGraph, submits: int = 1) -> Plan:
        dispatcher, built = self._device.dispatcher_type(self._device), graph_of(g)
        make = partial(Plan, submits=submits, pool=self._scratch)
        worker = executor_of(self._device).worker
        return worker.call(make, dispatcher, g.nodes, built.inputs, built.outputs)


def padded(values: Sequence[int], length: int, filler: int) -> NDArray[np.int32]:
    return np.array([*values, *[filler] * (length - len(values))], np.int32)


def row_copies(
    source: Buffer, target: Buffer, moves: Iterable[tuple[int, int]], row_bytes: int
) -> list[Copy]:
    """Copies on the device, each from a row of `source` to a row of `target`. Neighbours merge."""
    copies: list[Copy] = []
    adjoining = None
    for source_row, target_row in moves:
        if (source_row, target_row) == adjoining:
            copies[-1] = replace(copies[-1], nbytes=copies[-1].nbytes + row_bytes)
        else:
            handles = memory_of(source).handle, memory_of(target).handle
            copies.append(Copy(*handles, row_bytes, source_row * row_bytes, target_row * row_bytes))
        adjoining = source_row + 1, target_row + 1
    return copies
