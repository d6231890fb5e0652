"""`Contents`: the memory behind a traced array, which views share and assignments change.

A graph's values never change. So an assignment gives the memory a new value, and each view picks
its own out of that again. A value is a handle, or a real array while it depends on no input.

Whether NumPy gives a view or a copy depends on strides. So each array has a `layout`: a real array
of bytes with the same strides, on which NumPy itself is asked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.graph.numpy import table
from trueno.graph.op import Array, Tensor
from trueno.graph.value import Value

_UNKNOWN_SHARING = (
    "this array may share memory with one that was written to, in a way that tracing does not "
    "follow; call copy() on one of them"
)


def layout_like(array: Array) -> Array:
    """Zeros with the shape of `array`, a byte for each of its values, and as writeable."""
    steps = [stride // array.itemsize for stride in array.strides]
    spans = [step * max(size - 1, 0) for step, size in zip(steps, array.shape, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + 1, np.uint8)
    start = -sum(span for span in spans if span < 0)
    layout: Array = np.ndarray(array.shape, np.uint8, memory, start, steps)
    layout.flags.writeable = array.flags.writeable
    return layout


class Own:
    """Memory of an array's own."""

    def __init__(
        self,
        value: Any,
        like: Array | None = None,
        has_known_strides: bool = True,
        outsider: str | None = None,
    ) -> None:
        """It has the strides of `like`, or else of a real `value`, or else those of C order.

        `outsider` names an array from outside the function, which results cannot be written to.
        """
        self._value, self._outsider = value, outsider
        self._like = value if like is None and isinstance(value, np.ndarray) else like
        self.has_known_strides = has_known_strides or value.ndim < 2
        self._is_lost = False

    @property
    def value(self) -> Any:
        if self._is_lost:
            raise UnsupportedError(_UNKNOWN_SHARING)
        return self._value

    @cached_property
    def layout(self) -> Array:
        """It holds 1 at the places that are known to have been assigned."""
        if self._like is None:
            return np.zeros(self._value.shape, np.uint8)
        return layout_like(self._like)

    def assign(self, value: Tensor) -> None:
        self._check_is_the_functions()
        self._value = value

    def lose_track(self) -> None:
        self._check_is_the_functions()
        self._is_lost = True

    def _check_is_the_functions(self) -> None:
        if self._outsider:
            raise UnsupportedError(
                f"it writes results into {self._outsider}; work on a copy, and return that"
            )


@dataclass
class View:
    """Some of the values of `parent`."""

    parent: "Contents"
    layout: Array
    #: From the parent's value to the view's.
    pick: Callable[[Any], Any]
    #: From the parent's value and a new one for the view, to the parent's new value.
    put: Callable[[Tensor, Tensor], Tensor]
    _value: Any = None
    _picked_from: Any = None

    @property
    def has_known_strides(self) -> bool:
        return self.parent.has_known_strides

    @property
    def value(self) -> Any:
        source = self.parent.value
        # A real array changes in place, which a handle that was picked from it does not follow.
        may_lag = isinstance(source, np.ndarray) and isinstance(self._value, Value)
        if may_lag or source is not self._picked_from:
            self._value, self._picked_from = self.pick(source), source
        return self._value

    def assign(self, value: Tensor) -> None:
        self.parent.assign(self.put(table.tensor(self.parent.value, value), value))

    def lose_track(self) -> None:
        self.parent.lose_track()


class Alias:
    """What may or may not be a view of `parent`. Once one is written, the other cannot be read."""

    def __init__(self, value: Any, parent: "Contents") -> None:
        self._own = Own(value, has_known_strides=False)
        self._parent: Contents | None = parent
        self._parents_value = parent.value
        self.has_known_strides = False

    @property
    def layout(self) -> Array:
        return self._own.layout

    @property
    def value(self) -> Any:
        if self._parent and self._parent.value is not self._parents_value:
            raise UnsupportedError(_UNKNOWN_SHARING)
        return self._own.value

    def assign(self, value: Tensor) -> None:
        self._leave_parent()
        self._own.assign(value)

    def lose_track(self) -> None:
        self._leave_parent()
        self._own.lose_track()

    def _leave_parent(self) -> None:
        if self._parent:
            self._parent.lose_track()
        self._parent = None


Contents: TypeAlias = Own | View | Alias


def check_writeable(contents: Contents) -> None:
    if not contents.layout.flags.writeable:
        raise InvalidValueError("the array that it assigns to is read-only")


def is_in_c_order(contents: Contents) -> bool:
    """Whether no axis takes longer steps than one before it, so that results are in C order."""
    layout = contents.layout
    axes = zip(layout.strides, layout.shape, strict=True)
    steps = [abs(step) for step, size in axes if step and size > 1]
    return contents.has_known_strides and steps == sorted(steps, reverse=True)


def elementwise_result(value: Tensor, operands: Sequence[Contents]) -> Own:
    """NumPy's iterator lays such a result out as near to its operands as it can."""
    if all(map(is_in_c_order, operands)):
        return Own(value)
    if not all(x.has_known_strides for x in operands):
        return Own(value, has_known_strides=False)
    layouts = [np.broadcast_to(x.layout, value.shape) for x in operands]
    return Own(value, like=np.nditer([*layouts, None], ["zerosize_ok"]).operands[-1])
