"""Chooses a model's devices, what each holds, and how much it keeps for its sequences there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trueno.backends.selection import DeviceChain
from trueno.core.errors import OutOfMemoryError
from trueno.core.sizes import size_text
from trueno.llm.engine.scheduler import StepLimits, bucket_below
from trueno.llm.engine.sizes import (
    DEFAULT_SEQUENCES,
    FEWEST_SNAPSHOTS,
    CacheBudget,
    addressable_tokens,
    largest_budget,
    limits_for,
)
from trueno.llm.placement.assignment import Assignment, Demand, Load, Supply, all_on, assign, loads
from trueno.llm.placement.parts import Parts
from trueno.llm.placement.report import Placement, Share, holdings
from trueno.runtime.budget import host_bytes_left
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of, usable_bytes

#: A device that does not tell its size gets the model, until an allocation fails.
_UNKNOWN_BYTES = 2**62
#: What a device leaves free for its driver and for other programs, if a later one can take more.
_MARGIN_SHARE, _LARGEST_MARGIN = 1 / 16, 512 * 2**20
#: After an allocation has failed, a device gets this share of what it was to hold.
_RETREAT, _MOST_RETREATS = 0.85, 16
#: A split model's state beyond the least, as a share of its weights: where that pushes layers to
#: the CPU, and where it does not.
_COSTLY_STATE_SHARE, _FREE_STATE_SHARE = 1 / 8, 1 / 2
#: Bytes a second from the file to a GPU. Reordering weights on the host sets this pace.
_UPLOAD_RATE = 3e9
#: Below this many rows the CPU is bound by its memory, which is faster than any upload.
_FEWEST_VISITING_ROWS = 32


@dataclass(frozen=True)
class Visits:
    """In a step of `rows` or more, these of the CPU's weights are written to the first device."""

    #: The layer of each, by its key.
    layers: Mapping[str, int] = field(default_factory=dict)
    rows: int = 0


@dataclass(frozen=True)
class Layout:
    #: Those that hold something, in the order in which they were offered.
    devices: tuple[Device, ...]
    #: The device of each weight by its key, and that of each layer's state.
    weights: Mapping[str, Device]
    states: Sequence[Device]
    budget: CacheBudget
    limits: StepLimits
    visits: Visits
    placement: Placement


class Placer:
    """It allocates nothing, and reads no weight."""

    def __init__(
        self,
        parts: Parts,
        chain: DeviceChain,
        least: CacheBudget,
        sequences: int | None = None,
        queue: int = 0,
    ) -> None:
        self.parts, self._chain, self._least = parts, chain, least
        self._sequences, self._queue = sequences or DEFAULT_SEQUENCES, queue
        #: For devices that have proved to have less than they said.
        self._ceilings: dict[Device, int] = {}
        self._retreats = 0

    def layout(self) -> Layout:
        """The best for the memory that is free now. It raises `OutOfMemoryError` if none fits."""
        first = self._chain.first
        need = self._alone_on(first)
        if need.total <= self._capacity(first, with_margin=True):
            return self._whole(first)
        devices = self._chain.devices()
        if len(devices) > 1 and (layout := self._split(devices)):
            return layout
        # The temporaries are an estimate for the largest step, which may never come.
        if not self._retreats and need.weights + need.state <= self._capacity(first, False):
            return self._whole(first)
        free = (f"{d.info.name} has {size_text(self._capacity(d, False))} free" for d in devices)
        steps = f", and each needs {size_text(need.temporaries)} for a step" if devices[1:] else ""
        raise OutOfMemoryError(" and ".join(free) + steps)

    def retreat(self, failed: Layout) -> bool:
        """Give less to the devices of a layout that did not fit after all, if others can help."""
        last = self._chain.devices()[-1]
        for device, share in zip(failed.devices, failed.placement.shares, strict=True):
            if device is not last:
                planned = share.weights + share.state + share.temporaries
                if len(failed.devices) == 1:  # Its pools had not grown.
                    planned = self._alone_on(device).total
                self._ceilings[device] = int(min(planned, self._capacity(device, False)) * _RETREAT)
        self._retreats += 1
        return failed.devices != (last,) and self._retreats <= _MOST_RETREATS

    def _capacity(self, device: Device, with_margin: bool) -> int:
        free = usable_bytes(device)
        capacity = _UNKNOWN_BYTES if free is None else free
        if with_margin:
            capacity -= min(int(capacity * _MARGIN_SHARE), _LARGEST_MARGIN)
        return min(capacity, self._ceilings.get(device, capacity))

    def _limits(self, devices: Sequence[Device]) -> StepLimits:
        return limits_for(self.parts.network, devices, self._sequences, self._queue)

    def _alone_on(self, device: Device) -> Load:
        demand = self.parts.demand([device], self._least, self._limits([device]))
        return loads(demand, all_on(0, demand))[0]

    def _whole(self, device: Device) -> Layout:
        """Its pools take memory as they are used, up to a share of what the weights leave."""
        limits, context = self._limits([device]), self.parts.network.context
        weights = self._alone_on(device).weights
        budget = largest_budget(device, self._least, context, limits.sequences, weights)
        demand = self.parts.demand([device], budget, limits)
        return self._layout([device], budget, limits, demand, all_on(0, demand), Visits())

    def _split(self, devices: Sequence[Device]) -> Layout | None:
        """The devices are filled, so the pools get all their memory at once."""
        limits, supply = self._limits(devices), self._supply(devices)
        limits = replace(limits, logit_rows=limits.draws)  # More logits were not counted.
        weights = self._alone_on(devices[0]).weights
        for budget in self._budgets(devices, int(weights * _FREE_STATE_SHARE)):
            demand = self.parts.demand(devices, budget, limits)
            if (assignment := assign(demand, supply)) is None:
                continue
            on_cpu = self._on_cpu(assignment, supply)
            slows_tokens = on_cpu or (supply.ends_in_cpu and assignment.head == len(devices) - 1)
            is_modest = budget.nbytes <= weights * _COSTLY_STATE_SHARE
            if slows_tokens and not is_modest and budget.tokens > self._least.tokens:
                continue
            if assignment == all_on(assignment.head, demand):
                return self._whole(devices[assignment.head])
            visits = self._visits(on_cpu, devices, limits.rows)
            if visits.layers:
                # The first device needs room for the visitors, and so keeps less.
                roomy = replace(demand, visitors=self._largest_visit(on_cpu, devices[0]))
                if (smaller := assign(roomy, supply)) and smaller.head == 0:
                    visits = replace(visits, layers=self._on_cpu(smaller, supply))
                    return self._layout(devices, budget, limits, roomy, smaller, visits)
            return self._layout(devices, budget, limits, demand, assignment, Visits())
        return None

    def _supply(self, devices: Sequence[Device]) -> Supply:
        capacities = [self._capacity(device, device is not devices[-1]) for device in devices]
        on_host = (n for n, x in enumerate(devices) if executor_of(x).limits.shares_host_memory)
        host_bytes = host_bytes_left()
        return Supply(
            tuple(capacities),
            ends_in_cpu=devices[-1].info.backend == "cpu",
            on_host=frozenset(on_host),
            host_bytes=_UNKNOWN_BYTES if host_bytes is None else host_bytes,
        )

    def _budgets(self, devices: Sequence[Device], most_bytes: int) -> Iterator[CacheBudget]:
        """From the largest that is worth trying down to the least."""
        least, context = replace(self._least, is_reserved=True), self.parts.network.context
        roomier = replace(least, snapshots=max(least.snapshots, FEWEST_SNAPSHOTS))
        if not self._least.is_reserved:
            tokens = context * self._sequences
            addressable = min(addressable_tokens(device, least) for device in devices)
            while tokens > least.tokens:
                budget = replace(roomier, context=min(tokens, context), tokens=tokens)
                if tokens <= addressable and budget.nbytes <= most_bytes:
                    yield budget
                tokens = bucket_below(tokens - 1)
        yield roomier
        yield least

    def _on_cpu(self, assignment: Assignment, supply: Supply) -> dict[str, int]:
        """The layer of each weight of a layer that a CPU at the end holds."""
        parts, places = self.parts, self.parts.weight_places(assignment)
        cpu = len(supply.capacities) - 1 if supply.ends_in_cpu else None
        return {
            key: layer
            for layer in range(parts.depth)
            for key in (*parts.dense[layer], *parts.experts[layer])
            if places[key] == cpu
        }

    def _visits(
        self, on_cpu: Mapping[str, int], devices: Sequence[Device], most_rows: int
    ) -> Visits:
        """They pay from the rows that take the CPU as long as their upload takes."""
        parts, gpu, cpu = self.parts, devices[0], devices[-1]
        rate = executor_of(cpu).limits.products_per_second
        if not on_cpu or rate is None or not is_worth_visiting(gpu):
            return Visits()
        routed = [key for keys in parts.experts.values() for key in keys]
        used_share = parts.network.expert_products / max(parts.elements_in(routed), 1)
        experts = parts.elements_in(on_cpu.keys() & set(routed))
        products = parts.elements_in(on_cpu) - experts + experts * used_share
        upload_seconds = parts.bytes_on(gpu, on_cpu) / _UPLOAD_RATE
        rows = max(round(upload_seconds / (products / rate)), _FEWEST_VISITING_ROWS)
        return Visits(on_cpu, rows) if rows <= most_rows else Visits()

    def _largest_visit(self, on_cpu: Mapping[str, int], gpu: Device) -> int:
        """Layers differ in their formats, so two sets of buffers serve them all."""
        layers = set(on_cpu.values())
        groups = ([key for key, own in on_cpu.items() if own == layer] for layer in layers)
        return 2 * max(self.parts.bytes_on(gpu, keys) for keys in groups)

    def _layout(
        self,
        devices: Sequence[Device],
        budget: CacheBudget,
        limits: StepLimits,
        demand: Demand,
        assignment: Assignment,
        visits: Visits,
    ) -> Layout:
        used = {n: load for n, load in enumerate(loads(demand, assignment)) if load.weights}
        shares = (
            Share(
                devices[n].info, holdings(demand, assignment, n), x.weights, x.state, x.temporaries
            )
            for n, x in used.items()
        )
        return Layout(
            devices=tuple(devices[number] for number in used),
            weights={key: devices[n] for key, n in self.parts.weight_places(assignment).items()},
            states=[devices[number] for number in self.parts.state_places(assignment)],
            budget=budget,
            limits=limits,
            visits=visits,
            placement=Placement(tuple(shares)),
        )


def is_worth_visiting(device: Device) -> bool:
    """One that lives in the host's memory is seldom so much faster than the CPU."""
    return not executor_of(device).limits.shares_host_memory
