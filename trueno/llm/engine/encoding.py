"""An encoder's weights on a device, and its inputs sorted into batches of similar length."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div
from trueno.graph.builder import ComputeGraph
from trueno.graph.methods.base import graph_of
from trueno.llm.engine.scheduler import bucket
from trueno.llm.models.network import Network
from trueno.llm.text.framing import Framed
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ScratchPool
from trueno.runtime.plan import Plan

# Enough rows for a product to fill a large GPU, and few enough to cancel or share the device soon.
_MOST_TOKENS = 4096
_SHORTEST = 16
_INPUTS = ("tokens", "positions", "segments")


@dataclass(frozen=True)
class Batch:
    #: (texts, tokens), with the padding of both.
    shape: tuple[int, int]
    #: By their places in the caller's list.
    items: dict[int, Framed]

    def feeds(self) -> dict[str, NDArray[np.int32]]:
        tokens = np.zeros(self.shape, np.int32)
        lengths, firsts = np.ones((2, self.shape[0], 1))  # A spare row has a token, to attend to.
        for row, item in enumerate(self.items.values()):
            tokens[row, : len(item.ids)] = item.ids
            lengths[row], firsts[row] = len(item.ids), item.first_segment
        places = np.arange(self.shape[1], dtype=np.int32)
        positions, segments = np.where(places < lengths, places, -1), places >= firsts
        return dict(zip(_INPUTS, (tokens, positions, segments.astype(np.int32)), strict=True))


class Passes:
    def __init__(self, device: Device, network: Network) -> None:
        self.device, self._network, self._weights = device, network, network.upload(device)
        self._executor, self._scratch = executor_of(device), ScratchPool()
        limits = self._executor.limits
        by_work = limits.products_per_submit // network.products
        self._most_tokens = min(_MOST_TOKENS, by_work, limits.binding_bytes // (4 * network.widest))
        self._plans: dict[tuple[int, int], Plan] = {}

    def run(self, batch: Batch) -> Future[NDArray[np.float32]]:
        """A row for each of the batch's items."""
        feeds = batch.feeds()

        def job() -> NDArray[np.float32]:
            rows = self._plan(batch.shape).start(feeds, ["out"])().outputs["out"]
            return np.asarray(rows[: len(batch.items)])

        return self._executor.worker.submit(job)

    def batches(self, items: Sequence[Framed]) -> list[Batch]:
        """Longest first. No text is padded to twice its length, unless it is very short."""
        groups: list[tuple[int, dict[int, Framed]]] = []
        for place in sorted(range(len(items)), key=lambda place: -len(items[place].ids)):
            needed = _padded_length(len(items[place].ids))
            length, group = groups[-1] if groups else (0, {})
            if not group or 2 * needed <= length or len(group) == self._most_rows(length):
                groups.append((needed, {}))
            groups[-1][1][place] = items[place]
        return [Batch((bucket(len(group)), length), group) for length, group in groups]

    def _most_rows(self, length: int) -> int:
        return bucket(max(self._most_tokens // length, 1) + 1) // 2

    def _plan(self, shape: tuple[int, int]) -> Plan:
        """Plans share their temporaries, so all are kept."""
        if shape not in self._plans:
            g, network = ComputeGraph(), self._network
            tokens, positions, segments = (g.input(name, shape, "i32") for name in _INPUTS)
            g.output(
                "out", network.forward(g, self._weights, tokens, positions, (), None, segments)
            )
            # Attention doubles the work when a text is as long as a layer is wide.
            work = tokens.size * network.products * (network.widest + shape[1]) // network.widest
            self._plans[shape] = Plan(
                self.device.dispatcher_type(self.device),
                g.nodes,
                graph_of(g).inputs,
                graph_of(g).outputs,
                submits=ceil_div(work, self._executor.limits.products_per_submit),
                pool=self._scratch,
            )
        return self._plans[shape]


def _padded_length(tokens: int) -> int:
    """16, 32, 48, 64, 96, 128 and so on, so that few shapes need a plan."""
    length = bucket(max(tokens, _SHORTEST))
    return length * 3 // 4 if 2 * _SHORTEST < tokens <= length * 3 // 4 else length
