"""`Placement`: where a model lies, as users see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from trueno.core.sizes import size_text
from trueno.core.tables import aligned
from trueno.llm.placement.assignment import Assignment, Demand, all_on
from trueno.runtime.driver import DeviceInfo


@dataclass(frozen=True)
class Share:
    """What one device holds of a model. The sizes are in bytes."""

    device: DeviceInfo
    #: In words, with layers counted from 0.
    holds: str
    weights: int
    #: The most that the KV caches and recurrent states there may take.
    state: int
    #: What is set aside for the values within a step.
    temporaries: int


@dataclass(frozen=True, repr=False)
class Placement:
    """Which of a model's weights and state lie where. It prints as a table."""

    #: One for each of the model's devices.
    shares: tuple[Share, ...]

    @property
    def summary(self) -> str:
        """The same in one line."""
        return "; ".join(
            f"{share.holds} ({size_text(share.weights)}) on {share.device.name}"
            for share in self.shares
        )

    def __repr__(self) -> str:
        rows = [("device", "holds", "weights", "state", "temporaries")]
        for share in self.shares:
            weights, state, temporaries = map(
                size_text, (share.weights, share.state, share.temporaries)
            )
            rows.append((str(share.device), share.holds, weights, state, temporaries))
        return aligned(rows, text_columns=2)


def holdings(demand: Demand, assignment: Assignment, device: int) -> str:
    """What the device of this number holds."""
    if assignment == all_on(device, demand):
        return "the whole model"
    whole: list[int] = []
    dense_only: list[int] = []
    experts_only: list[int] = []
    for block, dense, experts in zip(
        demand.blocks, assignment.dense, assignment.experts, strict=True
    ):
        if dense == device and (experts == device or not any(block.experts)):
            whole += block.layers
        elif dense == device:
            dense_only += block.layers
        elif experts == device and any(block.experts):
            experts_only += block.layers
    things = []
    if assignment.tables == device and any(demand.tables):
        things.append("the embedding")
    if experts_only:
        things.append(f"the experts of {_layers(experts_only)}")
    if dense_only:
        things.append(f"{_layers(dense_only)} without experts")
    if whole:
        things.append(_layers(whole))
    if assignment.head == device:
        things.append("the output")
    return ", ".join(things)


def _layers(numbers: Sequence[int]) -> str:
    stretches = []
    # Consecutive numbers differ from their places in the list by the same amount.
    for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        stretches.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'layer' if len(numbers) == 1 else 'layers'} {' and '.join(stretches)}"
