"""How much a loaded model keeps for its sequences, and how large its steps may be."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trueno.core.numbers import ceil_div, round_up
from trueno.graph.cache import PAGE_TOKENS
from trueno.graph.ops.sampling import EDIT, TILE, words_in
from trueno.llm.engine.pages import pages_for
from trueno.llm.engine.sampling import most_edits
from trueno.llm.engine.scheduler import Bounds, bucket
from trueno.llm.models.network import Network
from trueno.llm.models.state import Kv, LayerState, Recurrent
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.kv_cache import KvCache

MOST_ROWS = 512
DEFAULT_SEQUENCES = 64
_FEWEST_PICKS = 64
#: Enough for an estimate of attention's work: few models have more.
_HEADS_PER_KV = 8
#: The part of a GPU's memory, after the weights, that sequences get. Others use the card too.
_SHARE = 1 / 4
#: What they get where the size of that memory is unknown, and where it is the host's.
_UNKNOWN_BYTES, _SOFTWARE_BYTES = 2**30, 2**27
#: A GPU takes about as long over this many rows as over one. A CPU pays for each sooner.
_CHEAP_ROWS, _CHEAP_SOFTWARE_ROWS = 64, 8


@dataclass(frozen=True)
class Room:
    """Space for `sequences` at once, of up to `context` tokens each and `tokens` in all."""

    states: Sequence[LayerState]
    kv_dtype: str
    context: int
    sequences: int
    tokens: int

    def window_of(self, kv: Kv) -> int | None:
        """Layers with the same window share a pool. One that is never left is none."""
        return kv.window if kv.window and kv.window < self.context else None

    @property
    def windows(self) -> list[int | None]:
        return [*{self.window_of(kv): None for kv in self.states if isinstance(kv, Kv)}]

    @property
    def is_recurrent(self) -> bool:
        return bool(_recurrent_sizes(self.states))

    def pages(self, window: int | None) -> int:
        if window is None:
            return pages_for(self.tokens)
        # A window may start and end within a page, and a step's rows come on top of it.
        held = self.sequences * (pages_for(window) + 2) + pages_for(MOST_ROWS)
        return min(pages_for(self.tokens), held)

    @property
    def nbytes(self) -> int:
        caches = sum(
            self.pages(self.window_of(kv)) * PAGE_TOKENS * kv.bytes_per_token(self.kv_dtype)
            for kv in self.states
            if isinstance(kv, Kv)
        )
        return caches + self.sequences * sum(_recurrent_sizes(self.states))


def state_bytes(
    states: Sequence[LayerState],
    *,
    context: int,
    cache_tokens: int | None = None,
    max_sequences: int | None = None,
    kv_dtype: str = "f16",
) -> int:
    """The least that `load` needs for its sequences. It takes more if the device has it."""
    return Room(states, kv_dtype, context, max_sequences or 1, cache_tokens or context).nbytes


def bounds_for(network: Network, device: Device, sequences: int | None, queue: int) -> Bounds:
    """Steps as large as the device's buffers allow. Call it once the weights are there."""
    binding = executor_of(device).limits.binding_bytes

    def rows_of(words: int) -> int:
        return min(bucket(max(binding // (4 * words), 1) + 1) // 2, MOST_ROWS)

    rows = rows_of(network.widest)
    logit_rows = min(rows, rows_of(round_up(network.vocab_size, TILE)))
    edits = most_edits(network.vocab_size, network.context) * words_in(EDIT)
    most = min(logit_rows, rows_of(edits))
    if recurrent := _recurrent_sizes(network.states):
        affordable = _spare_bytes(device) // 2 // sum(recurrent)
        sequences = sequences or min(max(affordable, 1), DEFAULT_SEQUENCES)
        sequences = min(sequences, max(binding // max(recurrent), 1))
    sequences = min(sequences or DEFAULT_SEQUENCES, most)
    picks = min(max(bucket(sequences), _FEWEST_PICKS), most)
    cheap = _CHEAP_SOFTWARE_ROWS if device.info.is_software else _CHEAP_ROWS
    return Bounds(sequences, queue, rows, logit_rows, picks, cheap, bool(recurrent))


def largest_room(device: Device, least: Room) -> Room:
    """As many tokens as the device can spare, from one context up to one for each sequence."""
    one = pages_for(least.context) * PAGE_TOKENS
    caches = (kv for kv in least.states if isinstance(kv, Kv))
    limits = [KvCache.most_tokens(device, kv.head_dim, least.kv_dtype) for kv in caches]
    choices = range(one, max(min([least.sequences * one, *limits]), one) + 1, PAGE_TOKENS)
    spare = _spare_bytes(device)
    fitting = bisect_right(choices, spare, key=lambda tokens: replace(least, tokens=tokens).nbytes)
    return replace(least, tokens=choices[max(fitting - 1, 0)])


def submits_for(rows: int, network: Network, products_per_submit: int) -> int:
    """Into how many submits to cut a step, so that none trips a watchdog at the longest context."""
    attention = sum(
        min(kv.window or network.context, network.context) * kv.kv_heads * kv.head_dim
        for kv in network.states
        if isinstance(kv, Kv)
    )
    products = network.products + 2 * _HEADS_PER_KV * attention
    return ceil_div(rows * products, products_per_submit)


def _spare_bytes(device: Device) -> int:
    if device.info.is_software:
        return _SOFTWARE_BYTES
    executor = executor_of(device)
    free = executor.worker.call(executor.driver.free_bytes)
    if free is None and executor.limits.device_bytes is not None:
        free = executor.limits.device_bytes - device.stats.bytes_in_use
    return _UNKNOWN_BYTES if free is None else int(free * _SHARE)


def _recurrent_sizes(states: Sequence[LayerState]) -> list[int]:
    return [state.nbytes for state in states if isinstance(state, Recurrent)]
