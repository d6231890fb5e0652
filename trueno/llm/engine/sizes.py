"""How much a loaded model keeps for its sequences, and how large its steps may be."""

from collections.abc import Sequence
from dataclasses import dataclass

from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.pages import pages_for
from trueno.llm.models.state import Kv, LayerState, Recurrent

MOST_ROWS = 512
DEFAULT_SEQUENCES = 64
_FEWEST_PICKS = 64
_MOST_HEADS_PER_KV = 8
#: The part of a GPU's memory, after the weights, that sequences get. Others use the card too.
_SHARE = 1 / 4
#: What they get where the size of that memory is unknown, and where it is the host's.
_UNKNOWN_BYTES, _SOFTWARE_BYTES = 2**30, 2**28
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


def _recurrent_sizes(states: Sequence[LayerState]) -> list[int]:
    return [state.nbytes for state in states if isinstance(state, Recurrent)]
