"""`Traced`: what a function gets for an array while it is traced.

It acts as an ndarray does, with NumPy's dtypes, views and assignments, over values that never
change: an assignment gives the array a new value, and its views work theirs out again. A value is
a handle, or a real array for as long as it depends on no input.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from trueno.core.errors import InvalidTypeError, UnsupportedError
from trueno.graph.numpy import indexing, table, ufuncs
from trueno.graph.numpy.layout import arange
from trueno.graph.numpy.methods import ArrayMethods
from trueno.graph.op import Tensor
from trueno.graph.ops.scatter import COMBINERS
from trueno.graph.value import Value
from trueno.tracing import dtypes, trees
from trueno.tracing.assignments import ASSIGNMENTS
from trueno.tracing.selection import Selection, selected

_RESHAPES = {np.reshape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d}
_VIEWS = {np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.real, *_RESHAPES}
_VIEWS |= {
    np.rot90,
    np.flip,
    np.flipud,
    np.fliplr,
    np.split,
    np.array_split,
    np.diagonal,
    np.broadcast_to,
}
_VIEWS |= {np.lib.stride_tricks.sliding_window_view}
#: These widen small integers, as their functions do.
_TOTALS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "reduce"): np.prod,
    (np.multiply, "accumulate"): np.cumprod,
}


@dataclass(frozen=True)
class _View:
    parent: "Traced"
    #: From the parent's value to the view's.
    pick: Callable[[Any], Any]
    #: From the parent's value and a new one for the view, to the parent's new value.
    put: Callable[[Tensor, Tensor], Tensor]


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    # What has no axes is one of NumPy's scalars, which never change.
    return lambda self, other: ufunc(self, other, **({"out": self} if self.shape else {}))


class Traced(ArrayMethods):
    def __init__(
        self, value: Any, dtype: Any = None, view: _View | None = None, owner: str | None = None
    ) -> None:
        """`owner` names an array from outside that an input's values cannot be written to."""
        self.shape, self.dtype = value.shape, np.dtype(value.dtype if dtype is None else dtype)
        self._value, self._view, self._owner = value, view, owner
        self._picked_from = view and view.parent.value

    @property
    def value(self) -> Any:
        if self._view and (source := self._view.parent.value) is not self._picked_from:
            self._value, self._picked_from = self._view.pick(source), source
        return self._value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._value.size)

    def __getitem__(self, key: Any) -> Any:
        if (mask := _mask_in(key)) is not None:
            return selected(self, mask, key)
        key = _key(key)
        like = _handle_in((self.value, key))
        result = self.value[key] if like is None else table.tensor(self.value, like)[key]
        if not isinstance(result, np.ndarray | Value):
            return result
        is_basic = not any(isinstance(x, Value | np.ndarray) for x in trees.leaves(key))
        if is_basic and self._is_view(operator.itemgetter(key)):
            view = _View(self, operator.itemgetter(key), lambda x, y: indexing.updated(x, key, y))
            return Traced(result, self.dtype, view)
        return Traced(result, self.dtype)

    def __setitem__(self, key: Any, new: Any) -> None:
        if (mask := _mask_in(key)) is not None:
            self[...] = selected(self, mask, key).replaced(new)
        else:
            self._update(_key(key), new, "set")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Selection) for x in inputs):
            return NotImplemented
        if _handle_in(values_in((inputs, options))) is None:
            return on_the_host(getattr(ufunc, method), inputs, options)
        if method == "at" and ufunc.__name__ in COMBINERS:
            return _as_target(inputs[0])._update(_key(inputs[1]), inputs[2], ufunc.__name__)
        out, where = options.pop("out", None), options.pop("where", None)
        if where is not None and (out is None or method != "__call__"):
            raise UnsupportedError(f"np.{ufunc.__name__}: on a device, where= needs out=")
        result = _ufunc(ufunc, method, inputs, options)
        if out is None:
            return result
        for target, value in zip(out, result if len(out) > 1 else [result], strict=True):
            if not np.can_cast(value.dtype, target.dtype, "same_kind"):
                raise InvalidTypeError(
                    f"np.{ufunc.__name__}: cannot put {value.dtype} into an array of {target.dtype}"
                )
            _as_target(target)[...] = value if where is None else np.where(where, value, target)
        return out if len(out) > 1 else out[0]

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return call_function(function, args, dict(options))

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        if isinstance(value := self.value, np.ndarray):
            return Traced(value.astype(dtype))
        signs_differ = np.dtype(dtype).kind == "u" and self.dtype.kind == "i"
        return Traced(
            dtypes.held_to(value, np.dtype(dtype), value if signs_differ else None), dtype
        )

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: object = None) -> None:
        self[...] = np.sort(self, axis)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        problem = "a conversion such as np.float32(x), or another library, needs a real array"
        return np.array(self._known(problem), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._known("the function branches on a value; choose with np.where"))

    def __int__(self) -> int:
        return int(self._known("int() needs a value"))

    def __index__(self) -> int:
        return operator.index(self._known("a size, a slice or a list's index needs a value"))

    def __float__(self) -> float:
        return float(self._known("float() and the math module need a value"))

    def __getattr__(self, name: str) -> Any:
        """The rest of an ndarray's attributes, as long as there is one."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        found = getattr(self._known(f".{name} has no op, and needs a value"), name)
        return found if not callable(found) else lambda *a, **k: on_the_host(found, a, k)

    def __eq__(self, other: object) -> Any:
        return other is not None and np.equal(self, other)  # type: ignore[call-overload]

    def __ne__(self, other: object) -> Any:
        return other is None or np.not_equal(self, other)  # type: ignore[call-overload]

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __ixor__ = _in_place(np.bitwise_xor)

    def __repr__(self) -> str:
        known = isinstance(self.value, np.ndarray)
        return repr(self.value) if known else f"Traced({self.dtype}{list(self.shape)})"

    def _known(self, problem: str) -> Any:
        if isinstance(self.value, Value):
            _refuse(f"{problem}, but {self!r} has none until the device runs")
        return self.value

    def _layout(self) -> Any:
        """An array with its strides, in memory that is never touched."""
        return (
            self._view.pick(self._view.parent._layout())
            if self._view
            else np.empty(self.shape, "u1")
        )

    def _is_view(self, pick: Callable[[Any], Any]) -> bool:
        """Whether NumPy would give a view, which for `reshape` depends on the strides."""
        layout = self._layout()
        return bool(np.may_share_memory(layout, pick(layout)))

    def _update(self, key: Any, new: Any, combine: str) -> None:
        new = as_array(new)
        like = _handle_in((self.value, key, values_in(new)))
        if like is None:
            return operator.setitem(self.value, key, values_in(new))
        stored = values_in(
            new.astype(self.dtype)
            if isinstance(new, Traced)
            else np.asarray(new).astype(self.dtype)
        )
        old = table.tensor(self.value, like)
        # `x[key] += y` changes the view, and then assigns it to itself.
        if combine == "set" and isinstance(stored, Value) and stored == old[key]:
            return
        value = indexing.updated(old, key, stored, combine)
        self._assign(value if combine == "set" else dtypes.held_to(value, self.dtype))

    def _assign(self, value: Tensor) -> None:
        if self._view:
            parent = self._view.parent
            return parent._assign(self._view.put(table.tensor(parent.value, value), value))
        if self._owner:
            _refuse(f"it writes results into {self._owner}; work on a copy, and return that")
        self._value = value


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedError(problem)


def _as_target(array: object) -> Traced:
    if not isinstance(array, Traced):
        _refuse("it writes results into an array that it did not make or get as an argument")
    return array


def _key(key: Any) -> Any:
    def entry(x: Any) -> Any:
        if isinstance(x, slice):
            ends = (x.start, x.stop, x.step)
            return slice(*(None if end is None else operator.index(end) for end in ends))
        return values_in(x)

    return tuple(map(entry, key)) if isinstance(key, tuple) else entry(key)


def _mask_in(key: Any) -> Traced | None:
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, Traced) and entry.dtype == bool and isinstance(entry.value, Value):
            return entry
    return None


def values_in(tree: Any) -> Any:
    return trees.mapped(lambda x: x.value if isinstance(x, Traced) else x, tree)


def _handle_in(values: Any) -> Tensor:
    return next((x for x in trees.leaves(values) if isinstance(x, Value)), None)


def is_known(tree: Any) -> bool:
    """Whether nothing in it depends on an input."""
    return _handle_in(values_in(tree)) is None


def as_array(x: Any) -> Any:
    """Nested lists that hold traced values, stacked. Anything else as it is."""
    if isinstance(x, list | tuple) and not is_known(x):
        return np.stack([np.asarray(item) if np.isscalar(item) else as_array(item) for item in x])
    return values_in(x) if isinstance(x, list | tuple) else x


def on_the_host(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """NumPy's own result. Its arrays are `Traced`, since inputs may yet index or fill them."""
    if not is_known((args, options)):
        _refuse(
            f"{getattr(function, '__name__', function)} has no op, so it cannot run on a device"
        )
    given = {id(x.value): x for x in trees.leaves((args, options)) if isinstance(x, Traced)}
    result = function(*values_in(args), **values_in(options))
    if function in _VIEWS and args and isinstance(args[0], Traced):
        return _as_views(function, args, options, result)

    def wrap(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        is_alias = any(np.may_share_memory(x, other.value) for other in given.values())
        owner = f"a view from {getattr(function, '__name__', '')}" if is_alias else None
        return given[id(x)] if id(x) in given else Traced(x, owner=owner)

    return trees.mapped(wrap, result)


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if is_known((args, options)):
        return on_the_host(function, args, options)
    if any(isinstance(x, Selection) for x in args):
        return NotImplemented
    if function is np.where and isinstance(args[0], bool):
        args = (np.bool_(args[0]), *args[1:])
    if function is np.astype:
        return args[0].astype(*args[1:], **options)
    if function in ASSIGNMENTS:
        return ASSIGNMENTS[function](_as_target(args[0]), *args[1:], **options)
    if function is np.result_type:
        return np.result_type(*(getattr(x, "dtype", x) for x in args))
    if (out := options.pop("out", None)) is not None:
        _as_target(out)[...] = call_function(function, args, options)
        return out
    values, named = values_in(args), values_in(options)
    result = table.call(function, values, named)
    if function in _VIEWS:
        return _as_views(function, args, options, result)
    if function in (np.meshgrid, np.broadcast_arrays):
        return tuple(map(Traced, result, map(np.result_type, args)))
    arrays = [*args, *options.values()]
    asked = table.argument(function, "dtype", args, options)

    def wrap(value: Any) -> Any:
        if not isinstance(value, Value):
            return Traced(value) if isinstance(value, np.ndarray) else value
        dtype = (
            dtypes.of_function(function, arrays, value.dtype) if asked is None else np.dtype(asked)
        )
        estimate = _estimate(
            function,
            args,
            dtype,
            lambda floats: table.call(
                function, floats, named | ({"dtype": None} if "dtype" in named else {})
            ),
        )
        return Traced(dtypes.held_to(value, dtype, estimate), dtype)

    return trees.mapped(wrap, result)


def _ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    inputs = [as_array(x) for x in inputs]
    if total := _TOTALS.get((ufunc, method)):
        return total(*inputs, **{"axis": 0, **options})
    if (asked := options.pop("dtype", None)) is not None:
        inputs = [x.astype(asked) if hasattr(x, "dtype") else x for x in inputs]
    if is_known(inputs):
        return on_the_host(getattr(ufunc, method), inputs, options)
    result = ufuncs.call(ufunc, method, values_in(inputs), options)
    kinds = dtypes.of_ufunc(ufunc, inputs * (1 if len(inputs) == ufunc.nin else 2))

    def again(floats: Sequence[Any]) -> Tensor:
        if ufunc in dtypes.ON_FLOATS:
            return dtypes.ON_FLOATS[ufunc](*floats)
        return ufuncs.call(ufunc, method, floats, options)

    made = [
        Traced(dtypes.held_to(value, dtype, _estimate(ufunc, inputs, dtype, again)), dtype)
        for value, dtype in zip(result if ufunc.nout > 1 else [result], kinds, strict=True)
    ]
    return tuple(made) if ufunc.nout > 1 else made[0]


def _estimate(
    function: Any, args: Sequence[Any], dtype: np.dtype[Any], again: Callable[[Any], Tensor]
) -> Tensor:
    """The result in floats, if it is a wide integer that may not fit a device."""
    if function not in dtypes.GROW or not dtypes.is_wider_than_a_device(dtype):
        return None
    if all(x.dtype == bool for x in args if isinstance(x, Traced)) and function in (
        np.sum,
        np.cumsum,
    ):
        return None
    return again([x.astype(np.float32).value if isinstance(x, Traced) else x for x in args])


def _as_views(function: Any, args: Sequence[Any], options: Mapping[str, Any], result: Any) -> Any:
    parent, rest, named = args[0], values_in(args[1:]), values_in(options)

    def wrap(value: Any, number: int | None) -> Traced:
        def pick(source: Any) -> Any:
            picked = function(source, *rest, **named)
            return picked if number is None else picked[number]

        def put(old: Tensor, new: Tensor) -> Tensor:
            if function in _RESHAPES:
                return new.reshape(old.shape)
            places = pick(arange(old, old.shape)).ravel()
            return indexing.updated(old.ravel(), places, new.ravel()).reshape(old.shape)

        if parent._is_view(pick):
            return Traced(value, parent.dtype, _View(parent, pick, put))
        return Traced(value.copy(), parent.dtype)

    if isinstance(result, list):
        return [wrap(value, number) for number, value in enumerate(result)]
    return wrap(result, None)
