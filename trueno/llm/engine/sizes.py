"""How much a loaded model may keep of its sequences, and how large its steps may be."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trueno.core.errors import OutOfMemoryError
from trueno.core.host import host_memory_bytes
from trueno.core.numbers import round_up
from trueno.core.sizes import size_text
from trueno.graph.cache import PAGE_TOKENS
from trueno.graph.ops.sampling import TILE
from trueno.llm.engine.pages import KvPool, PagePool, pages_for
from trueno.llm.engine.scheduler import StepLimits, bucket, bucket_below
from trueno.llm.engine.sequences import Pools
from trueno.llm.models.network import Blueprint
from trueno.llm.models.state import Kv, LayerState, Recurrent
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of, usable_bytes
from trueno.runtime.kv_cache import addressable, check_addressable

#: Every model gets a context of at least this, if it has one. Pools and plans start at this size.
SHORT_CONTEXT = 4096
MOST_ROWS = 512
DEFAULT_SEQUENCES = 64
_FEWEST_DRAWS = 64
#: Enough for an estimate of attention's work: few models have more.
_HEADS_PER_KV = 8

#: The share of the free memory that sequences may grow to, on a device with memory of its own and
#: on one that uses the host's. Steps need their temporaries, and other programs need the rest.
_CACHE_SHARE, _HOST_CACHE_SHARE = 3 / 4, 1 / 2
#: What they may grow to on a device that does not tell what is free.
_UNKNOWN_SPARE_BYTES = 2**30
#: The share of the sequences' memory that windows and recurrent states may take.
_SNAPSHOT_SHARE = 1 / 3
#: Recurrent states that get memory at first: a sequence's own, one for its guesses, and snapshots.
_FIRST_SLOTS = 4
#: One chat has use for this many: those, and snapshots at each of its branch points.
FEWEST_SNAPSHOTS = 8
#: Snapshots beyond one for each running sequence.
_SPARE_SNAPSHOTS = 32
#: By default, evicted prefixes get this share of the host's memory, up to this size.
_HOST_SHARE, _MOST_HOST_BYTES = 1 / 4, 8 * 2**30


@dataclass(frozen=True)
class CacheBudget:
    """The most that a model keeps of its sequences. Memory is taken as it is needed."""

    states: Sequence[LayerState]
    kv_dtype: str
    #: The most tokens in one sequence, and in all of them together.
    context: int
    tokens: int
    #: How many windows and recurrent states it has room for, those of running sequences included.
    snapshots: int
    #: Whether the KV pools get all their memory at once.
    is_reserved: bool = False

    def window_of(self, kv: Kv) -> int | None:
        """Layers with the same window share a pool. One that no sequence leaves counts as none."""
        return kv.window if kv.window and kv.window < self.context else None

    @property
    def windows(self) -> list[int | None]:
        """One for each KV pool."""
        caches = (state for state in self.states if isinstance(state, Kv))
        return list(dict.fromkeys(map(self.window_of, caches)))

    def pages(self, window: int | None) -> int:
        if window is None:
            return pages_for(self.tokens)
        # A window may start and end within a page, and a step's rows come on top of it.
        held = self.snapshots * (pages_for(window) + 2) + pages_for(MOST_ROWS)
        return min(pages_for(self.tokens), held)

    def page_bytes(self, window: int | None) -> int:
        """Of all layers with this window."""
        caches = (s for s in self.states if isinstance(s, Kv) and self.window_of(s) == window)
        return PAGE_TOKENS * sum(kv.bytes_per_token(self.kv_dtype) for kv in caches)

    @property
    def slot_bytes(self) -> int:
        """The state of all recurrent layers, for one sequence."""
        return sum(state.nbytes for state in self.states if isinstance(state, Recurrent))

    @property
    def snapshot_bytes(self) -> int:
        windows = filter(None, self.windows)
        return self.slot_bytes + sum(pages_for(w) * self.page_bytes(w) for w in windows)

    @property
    def nbytes(self) -> int:
        return sum(map(self.bytes_of_layer, range(len(self.states))))

    def bytes_of_layer(self, layer: int) -> int:
        state = self.states[layer]
        if isinstance(state, Kv):
            tokens = self.pages(self.window_of(state)) * PAGE_TOKENS
            return tokens * state.bytes_per_token(self.kv_dtype)
        return self.snapshots * state.nbytes if isinstance(state, Recurrent) else 0

    def pools(self, host_bytes: int = 0) -> Pools:
        """Empty ones. They divide `host_bytes` as they divide the device's memory."""

        def on_host(pages: int) -> int:
            return pages * host_bytes // self.nbytes

        kv = []
        for window in self.windows:
            size = self.pages(window)
            allocated = size if self.is_reserved else min(size, pages_for(SHORT_CONTEXT))
            kv.append(KvPool(size, window, allocated, on_host(size)))
        if not self.slot_bytes:
            return Pools(kv)
        allocated = min(self.snapshots, _FIRST_SLOTS)
        return Pools(kv, PagePool(self.snapshots, allocated, on_host(self.snapshots)))


def least_budget(
    states: Sequence[LayerState],
    *,
    context: int,
    cache_tokens: int | None = None,
    max_sequences: int | None = None,
    kv_dtype: str = "f16",
) -> CacheBudget:
    """What `load` with these arguments cannot do without."""
    snapshots = max_sequences or 1
    if any(isinstance(state, Recurrent) for state in states):
        snapshots = max(snapshots + 1, _FIRST_SLOTS)
    tokens = cache_tokens or context
    return CacheBudget(states, kv_dtype, context, tokens, snapshots, bool(cache_tokens))


def largest_budget(
    device: Device, least: CacheBudget, context: int, sequences: int, weight_bytes: int = 0
) -> CacheBudget:
    """As much as the device can spare, for up to `sequences` of up to `context` tokens each.

    `weight_bytes` are yet to be allocated there.
    """
    _check_pool_sizes(device, least)
    free = usable_bytes(device)
    free = None if free is None else max(free - weight_bytes, 0)
    if free is not None and least.nbytes > free:
        raise OutOfMemoryError(f"{device.info.name} has {size_text(free)} free after the weights")
    limits = executor_of(device).limits
    share = _HOST_CACHE_SHARE if limits.shares_host_memory else _CACHE_SHARE
    spare = _UNKNOWN_SPARE_BYTES if free is None else int(free * share)
    if least.nbytes > spare:  # So much memory might not be there any more when it is needed.
        least = replace(least, is_reserved=True)
    spare = min(spare, limits.cache_bytes or spare)
    budget = replace(least, context=context)
    if budget.snapshot_bytes:
        affordable = int(spare * _SNAPSHOT_SHARE) // budget.snapshot_bytes
        # A window can be so large that a few would cost most of the context.
        fewest = FEWEST_SNAPSHOTS if budget.slot_bytes else 1
        snapshots = min(max(affordable, fewest), sequences + _SPARE_SNAPSHOTS)
        snapshots = min(max(snapshots, least.snapshots), _most_slots(device, least.states))
        budget = replace(budget, snapshots=snapshots)
    if least.is_reserved:
        return replace(budget, context=least.context)

    most = min(sequences * round_up(context, PAGE_TOKENS), addressable_tokens(device, least))
    choices = range(round_up(least.tokens, PAGE_TOKENS), most + 1, PAGE_TOKENS)
    fitting = bisect_right(choices, spare, key=lambda tokens: replace(budget, tokens=tokens).nbytes)
    tokens = choices[fitting - 1] if fitting else least.tokens
    return replace(budget, context=min(context, tokens), tokens=tokens)


def addressable_tokens(device: Device, budget: CacheBudget) -> int:
    """The largest KV pool that the device's buffers allow."""
    caches = (state for state in budget.states if isinstance(state, Kv))
    most = (addressable(device, kv.head_bytes(budget.kv_dtype)) for kv in caches)
    return min(most, default=sys.maxsize)


def default_host_bytes(device: Device) -> int:
    """Nothing where the device's memory is the host's: a copy would free none."""
    if executor_of(device).limits.shares_host_memory:
        return 0
    return min(int((host_memory_bytes() or 0) * _HOST_SHARE), _MOST_HOST_BYTES)


def limits_for(
    network: Blueprint, devices: Sequence[Device], sequences: int, queue: int
) -> StepLimits:
    """Steps as large as the buffers of all these devices allow."""
    limits = [executor_of(device).limits for device in devices]
    binding = min(own.binding_bytes for own in limits)

    def most_rows(columns: int) -> int:
        return min(bucket_below(binding // (4 * columns)), MOST_ROWS)

    rows = most_rows(network.widest)
    logit_rows = min(rows, most_rows(round_up(network.vocab_size, TILE)))
    sequences = min(sequences, logit_rows)
    return StepLimits(
        sequences=sequences,
        queue=queue,
        rows=rows,
        logit_rows=logit_rows,
        draws=min(max(bucket(sequences), _FEWEST_DRAWS), logit_rows),
        cheap_rows=min(own.cheap_rows for own in limits),
        expert_share=network.expert_products / network.products,
    )


def products_in(rows: int, network: Blueprint, reach: int) -> int:
    """About how many multiply-adds a step has, when its sequences have `reach` tokens."""
    attention = sum(
        min(kv.window or reach, reach) * kv.kv_heads * kv.head_dim
        for kv in network.states
        if isinstance(kv, Kv)
    )
    return rows * (network.products + 2 * _HEADS_PER_KV * attention)


def _check_pool_sizes(device: Device, budget: CacheBudget) -> None:
    """Now, and not when a pool grows."""
    for kv in budget.states:
        if isinstance(kv, Kv):
            tokens = budget.pages(budget.window_of(kv)) * PAGE_TOKENS
            check_addressable(device, tokens, kv.head_bytes(budget.kv_dtype))


def _most_slots(device: Device, states: Sequence[LayerState]) -> int:
    """A layer's slots lie in one buffer. With fewer than two, allocating them says so."""
    largest = max((s.nbytes for s in states if isinstance(s, Recurrent)), default=1)
    return max(executor_of(device).limits.binding_bytes // largest, 2)
