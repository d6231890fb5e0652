"""Which device each part of a model goes to. This is plain logic, on sizes alone.

What is read for every token goes to the first devices: the head, and then the layers from the last
one back. So a step starts on the last device and ends on the first, and crosses once between each
two. If the last device is the CPU, it takes what costs least there before it takes whole layers:
lookup tables, of which a token reads one row, and routed experts, of which it reads a few.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

#: Of one thing, on each device in turn. Backends lay weights out differently.
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """Layers that lie together: one, or several that share keys and values."""

    layers: range
    dense: Sizes
    experts: Sizes
    state: int


@dataclass(frozen=True)
class Demand:
    """A model, in bytes."""

    tables: Sizes
    blocks: tuple[Block, ...]
    #: The last norm, the output matrix, and whatever else follows the layers.
    head: Sizes
    #: That of a draft head's layers.
    head_state: int = 0
    #: A step's temporaries on each device that has work, and what logits add where the head is.
    step: int = 0
    logits: int = 0
    #: What the first device keeps free for weights that come to it for a step.
    visitors: int = 0


@dataclass(frozen=True)
class Supply:
    """The devices, in the order in which they are filled."""

    #: The bytes that each can give.
    capacities: Sizes
    ends_in_cpu: bool
    #: The devices that live in the host's memory, and what that has for all of them together.
    on_host: frozenset[int] = frozenset()
    host_bytes: int = 0


@dataclass(frozen=True)
class Assignment:
    """The number of a device for each part of a `Demand`."""

    tables: int
    #: One for each block. A block's state lies with its dense weights.
    dense: tuple[int, ...]
    experts: tuple[int, ...]
    head: int


@dataclass(frozen=True)
class Load:
    """What an assignment puts on one device, in bytes."""

    weights: int
    state: int
    temporaries: int

    @property
    def total(self) -> int:
        return self.weights + self.state + self.temporaries


def assign(demand: Demand, supply: Supply) -> Assignment | None:
    """The best assignment that fits, if one does."""
    fitting = (x for x in _candidates(demand, supply) if _fits(loads(demand, x), supply))
    return next(fitting, None)


def loads(demand: Demand, assignment: Assignment) -> list[Load]:
    """One for each device."""
    found = []
    for device, tables in enumerate(demand.tables):
        weights = state = temporaries = 0
        if assignment.tables == device:
            weights += tables
        for block, dense, experts in zip(
            demand.blocks, assignment.dense, assignment.experts, strict=True
        ):
            if dense == device:
                weights += block.dense[device]
                state += block.state
            if experts == device:
                weights += block.experts[device]
        if assignment.head == device:
            weights += demand.head[device]
            state += demand.head_state
            temporaries += demand.logits
        if weights:
            temporaries += demand.step + (demand.visitors if device == 0 else 0)
        found.append(Load(weights, state, temporaries))
    return found


def all_on(device: int, demand: Demand) -> Assignment:
    everywhere = (device,) * len(demand.blocks)
    return Assignment(device, everywhere, everywhere, device)


def _fits(found: Sequence[Load], supply: Supply) -> bool:
    pairs = zip(found, supply.capacities, strict=True)
    on_host = sum(found[device].total for device in supply.on_host)
    return on_host <= supply.host_bytes and all(load.total <= most for load, most in pairs)


def _candidates(demand: Demand, supply: Supply) -> Iterator[Assignment]:
    """Best first."""
    yield all_on(0, demand)
    last = len(supply.capacities) - 1
    if supply.ends_in_cpu:
        # As few layers as possible give up their experts, so long as all else stays off the CPU.
        for spilled in range(len(demand.blocks)):
            filled = _fill(demand, supply, spilled)
            if last not in filled.dense:
                yield filled
        yield _fill(demand, supply, spilled=len(demand.blocks))
    # A CPU with little memory may have no room for all experts, but for fewer whole layers.
    yield _fill(demand, supply, spilled=0)
    # Every further device needs temporaries, so one alone may have room where several have not.
    yield from (all_on(device, demand) for device in range(1, last + 1))


def _fill(demand: Demand, supply: Supply, spilled: int) -> Assignment:
    """The devices in turn, with the experts of the first `spilled` blocks on the last one.

    That one takes whatever is left, whether it has room or not.
    """
    left = [capacity - demand.step for capacity in supply.capacities]
    left[0] -= demand.visitors
    last = len(left) - 1

    def take(sizes: Sequence[int], first: int) -> int:
        device = next((n for n in range(first, last) if sizes[n] <= left[n]), last)
        left[device] -= sizes[device]
        return device

    head = take([size + demand.head_state + demand.logits for size in demand.head], first=0)
    dense, experts, filling = [], [], 0
    for number, block in reversed(list(enumerate(demand.blocks))):
        sizes = [size + block.state for size in block.dense]
        if number >= spilled:
            sizes = [size + own for size, own in zip(sizes, block.experts, strict=True)]
        device = take(sizes, filling)
        dense.append(device)
        experts.append(device if number >= spilled else last)
        # Going back to an earlier device costs two cuts, which only pays after a large block.
        if len(block.layers) == 1:
            filling = device
    tables = last if supply.ends_in_cpu else take(demand.tables, filling)
    return Assignment(tables, tuple(reversed(dense)), tuple(reversed(experts)), head)
