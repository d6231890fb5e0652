"""Finds out which of NumPy's results are views, and how to write through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trueno.graph.numpy import indexing, table
from trueno.graph.numpy.layout import arange
from trueno.graph.op import Tensor
from trueno.graph.value import Value
from trueno.tracing import trees
from trueno.tracing.contents import Alias, Contents, View, layout_like
from trueno.tracing.typed import handle_in

#: Whether these give a view depends on the strides.
_VIEW_OR_COPY = {np.reshape, np.ravel}
#: They keep the order of the values.
_RESHAPES = {np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.real, *_VIEW_OR_COPY}
_VIEWS = {np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.rot90, *_RESHAPES}
_VIEWS |= {np.flip, np.flipud, np.fliplr, np.split, np.array_split, np.diagonal}
_VIEWS |= {np.broadcast_to, np.broadcast_arrays, np.lib.stride_tricks.sliding_window_view}


def may_give_views(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if function is np.diff:  # Of order 0, it gives its argument.
        return bool(args) and (args[1] if len(args) > 1 else options.get("n")) == 0
    if function is np.einsum:
        return len(args) == 2 and isinstance(args[0], str)
    if function is np.diag:
        return bool(args) and np.ndim(args[0]) == 2
    if function in (np.atleast_1d, np.atleast_2d):
        return len(args) == 1
    return bool(args) and function in _VIEWS


def source_of(function: Any, result: int | None) -> int:
    """The position of the argument that a result may be a view of."""
    if function is np.broadcast_arrays:
        return result or 0
    return 1 if function is np.einsum else 0


@dataclass(frozen=True)
class Call:
    """One result of a call, as a function of the argument at `place`."""

    function: Any
    args: Sequence[Any]
    options: Mapping[str, Any]
    place: int
    #: Which result, if there are several.
    result: int | None

    def pick(self, source: Any) -> Any:
        # Of the other arrays only the shapes matter, and a real source must give a real view.
        args = [np.broadcast_to(0, x.shape) if isinstance(x, Value) else x for x in self.args]
        args[self.place] = source
        picked = self.function(*args, **self.options)
        return picked if self.result is None else picked[self.result]

    def put(self, old: Tensor, new: Tensor) -> Tensor:
        if self.function in _RESHAPES:
            return new.reshape(old.shape)
        places = self.pick(arange(old, old.shape)).ravel()
        return indexing.updated(old.ravel(), places, new.ravel()).reshape(old.shape)


def shared_by(call: Call, parent: Contents, value: Any) -> Contents | None:
    """The memory of the call's result, which has `value`. None if NumPy makes a copy."""
    if call.function in _VIEW_OR_COPY and not parent.has_known_strides:
        return Alias(value, parent)
    layout = call.pick(parent.layout)
    if not np.may_share_memory(layout, parent.layout):
        return None
    return View(parent, layout, call.pick, call.put)


def picked(value: Any, key: Any) -> Any:
    """`value[key]`, on the host if both are known."""
    like = handle_in((value, key))
    return value[key] if like is None else table.tensor(value, like)[key]


def indexed(parent: Contents, key: Any) -> View | None:
    """For a key of slices and single indices. None if it picks a scalar."""
    picked(parent.value, key)  # It refuses a key that does not fit.
    if not all(parent.layout.shape):
        return None
    # Any index gives the same strides. But one from the device does not tell which places.
    layout = parent.layout[trees.mapped(lambda x: 0 if isinstance(x, Value) else x, key)]
    if not isinstance(layout, np.ndarray):
        return None
    return View(
        parent,
        layout if handle_in(key) is None else layout_like(layout),
        pick=lambda source: picked(source, key),
        put=lambda old, new: indexing.updated(old, key, new),
    )
