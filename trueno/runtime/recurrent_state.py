"""`RecurrentState`: what one recurrent layer remembers of each sequence, on a device."""

from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.numbers import whole_number
from trueno.graph.cache import StateView
from trueno.graph.value import Value
from trueno.quant.host import as_shape
from trueno.runtime.buffer import Buffer
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of

# The kernels keep a convolution's inputs, and a slice of a head's columns, in registers.
_MAX_TAPS, _MAX_KEY_DIM = 16, 256


class RecurrentState:
    """Room for `slots` sequences, in float32.

    `conv` is (taps - 1, channels), for the convolution's last inputs, and `memory` is
    (value_heads, key_dim, value_dim), which a convolution alone does not need. A sequence starts
    from zeros at position 0, whatever its slot held.
    """

    def __init__(
        self,
        device: Device,
        slots: int,
        *,
        conv: tuple[int, int],
        memory: tuple[int, int, int] | None = None,
    ) -> None:
        slots, past = whole_number("slots", slots), as_shape(conv)
        heads = () if memory is None else as_shape(memory)
        if len(past) != 2 or len(heads) not in (0, 3) or min(slots, *past, *heads) < 1:
            raise InvalidValueError(
                "a recurrent state needs positive slots, conv=(taps - 1, channels) and "
                f"memory=(value_heads, key_dim, value_dim), not {slots}, {past} and {heads}"
            )
        if past[0] >= _MAX_TAPS:
            raise InvalidValueError(f"conv is for {past[0] + 1} taps; the limit is {_MAX_TAPS}")
        if heads and (heads[1] % 4 or heads[2] % 4 or heads[1] > _MAX_KEY_DIM):
            raise InvalidValueError(
                f"key_dim and value_dim must be multiples of 4, and key_dim at most "
                f"{_MAX_KEY_DIM}, not {heads[1:]}"
            )
        executor = executor_of(device)
        each = max(executor.stored_bytes(shape, "f32") for shape in (past, heads))
        if slots > (most := executor.limits.binding_bytes // each):
            raise OutOfMemoryError(
                f"a recurrent state of {slots:,} slots does not fit {device.info.name}: it must "
                f"lie in one buffer, which holds at most {most:,}"
            )
        self._history = executor.worker.call(executor.empty, (slots, *past), "f32", True)
        self._memory: Buffer | None = None
        if heads:
            self._memory = executor.worker.call(executor.empty, (slots, *heads), "f32", True)
        self._first_slot = device.upload([0], "i32")

    def at(
        self, positions: Value, slots: Value | None = None, starts: Value | None = None
    ) -> StateView:
        """The `state=` argument of a recurrent op whose rows are at `positions`.

        `slots` has the slot of each sequence, and no two in use may be the same. Sequence s has
        the rows `starts[s]:starts[s + 1]`. Without `starts`, one sequence has all the rows, or
        there is one for each. A sequence's positions are consecutive, and then -1 for padding.

        `slots` may also have a pair for each sequence: the slot to read, and the slot to write.
        The first then stays as it is. Several sequences may read a slot that none writes.
        """
        where = self._first_slot if slots is None else slots
        return StateView(self._history, self._memory, positions, where, starts)

    def __repr__(self) -> str:
        slots, conv = self._history.shape[0], self._history.shape[1:]
        memory = None if self._memory is None else self._memory.shape[1:]
        return f"RecurrentState({slots} slots, conv={conv}, memory={memory})"


def buffers_of(state: RecurrentState) -> tuple[Buffer, ...]:
    """Its memory. The first axis of each buffer is the slot."""
    return (state._history,) if state._memory is None else (state._history, state._memory)
