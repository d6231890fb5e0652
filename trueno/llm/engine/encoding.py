"""An encoder's weights on a device, and its inputs sorted into batches of similar length."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING
from trueno.llm.engine.plans import Planner, StepPlan
from trueno.llm.engine.scheduler import bucket, bucket_below
from trueno.llm.models.network import Network
from trueno.llm.text.framing import Framed
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

#: Enough rows for a product to fill a large GPU.
_MOST_TOKENS = 4096
#: Others wait for the device while a batch runs. So a batch is no more work than a decode step of
#: a model with this many weights, with as many rows as cost the device one pass over them.
_WEIGHTS_OF_A_TURN = 2**32
#: A batch may always have this many times those rows, since fewer would not use the device well.
_FEWEST_CHEAP_STEPS = 32
_SHORTEST = 16


@dataclass(frozen=True)
class TextBatch:
    #: (texts, tokens), with the padding of both.
    shape: tuple[int, int]
    #: By their places in the caller's list.
    items: dict[int, Framed]

    def feeds(self) -> dict[str, NDArray[np.int32]]:
        tokens, segments = np.zeros(self.shape, np.int32), np.zeros(self.shape, np.int32)
        positions = np.full(self.shape, PADDING, np.int32)
        positions[:, 0] = 0  # A spare row needs one token to attend to.
        for row, item in enumerate(self.items.values()):
            length = len(item.ids)
            tokens[row, :length], positions[row, :length] = item.ids, np.arange(length)
            segments[row, item.first_segment :] = 1
        return {"tokens": tokens, "positions": positions, "segments": segments}


class EncoderRunner:
    def __init__(self, device: Device, network: Network) -> None:
        self.device, self._network, self._weights = device, network, network.upload(device)
        self._executor, self._planner = executor_of(device), Planner([device])
        self._most_tokens = _most_tokens(device, network)
        self._plans: dict[tuple[int, int], StepPlan] = {}

    def run(self, batch: TextBatch) -> Future[NDArray[np.float32]]:
        """A row for each of the batch's items."""
        feeds = batch.feeds()

        def job() -> NDArray[np.float32]:
            plan = self._plan_of(batch.shape)
            # Not every model has a use for every input.
            wait = plan.start({name: feeds[name] for name in plan.inputs}, ["out"])
            return np.asarray(wait().outputs["out"][: len(batch.items)])

        return self._executor.worker.submit(job)

    def batches(self, items: Sequence[Framed]) -> list[TextBatch]:
        """Longest first. No text is padded to twice its length, unless it is very short."""
        groups: list[tuple[int, dict[int, Framed]]] = []
        for place in sorted(range(len(items)), key=lambda place: -len(items[place].ids)):
            length = _padded_length(len(items[place].ids))
            if not (groups and self._may_join(length, *groups[-1])):
                groups.append((length, {}))
            groups[-1][1][place] = items[place]
        return [TextBatch((bucket(len(group)), length), group) for length, group in groups]

    def _may_join(self, length: int, group_length: int, group: dict[int, Framed]) -> bool:
        most_texts = bucket_below(self._most_tokens // group_length)
        return 2 * length > group_length and len(group) < most_texts

    def _plan_of(self, shape: tuple[int, int]) -> StepPlan:
        """Plans share their temporaries, so all are kept."""
        if shape not in self._plans:
            g, network = ComputeGraph(), self._network
            tokens = g.input("tokens", shape, "i32")
            positions = g.input("positions", shape, "i32")
            segments = g.input("segments", shape, "i32")
            out = network.forward(g, self._weights, tokens, positions, views=(), segments=segments)
            g.output("out", out)
            # Attention doubles the work when a text is as long as a layer is wide.
            work = tokens.size * network.products * (network.widest + shape[1]) // network.widest
            self._plans[shape] = self._planner.plan(g, products=work)
        return self._plans[shape]


def _most_tokens(device: Device, network: Network) -> int:
    """In one batch."""
    limits = executor_of(device).limits
    cheap = limits.cheap_rows
    in_a_turn = max(cheap * _WEIGHTS_OF_A_TURN // network.products, cheap * _FEWEST_CHEAP_STEPS)
    in_a_submit = limits.products_per_submit // network.products
    in_a_buffer = limits.binding_bytes // (4 * network.widest)
    return min(_MOST_TOKENS, in_a_turn, in_a_submit, in_a_buffer)


def _padded_length(tokens: int) -> int:
    """16, 32, 48, 64, 96, 128 and so on, so that few shapes need a plan."""
    length = bucket(max(tokens, _SHORTEST))
    three_quarters = length * 3 // 4
    return three_quarters if 2 * _SHORTEST < tokens <= three_quarters else length
