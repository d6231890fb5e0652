"""NumPy as a traced function sees it.

NumPy's dispatch protocols leave out `np.zeros(n)[i] = traced` and `np.asarray(traced)`. So the
functions here make `Traced` arrays where NumPy's would make its own.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.numpy import table
from trueno.tracing.contents import Alias
from trueno.tracing.traced import Traced, as_array, call_function, on_the_host
from trueno.tracing.typed import is_known

_SEEDED = ("default_rng", "RandomState")


def is_numpys(value: object) -> bool:
    """Whether it is a module or a function of NumPy's that would not dispatch, or not always."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "numpy"
    module = getattr(value, "__module__", None) if callable(value) else None
    is_theirs = isinstance(module, str) and module.partition(".")[0] == "numpy"
    return value is np.ndarray or (is_theirs and not isinstance(value, type | np.ufunc))


def stand_in_for(thing: Any) -> Any:
    if isinstance(thing, ModuleType):
        return _Module(thing)
    if thing is np.ndarray:
        return _Ndarray

    @wraps(thing)
    def call(*args: Any, **options: Any) -> Any:
        if is_known((args, options)):
            return on_the_host(thing, args, options)
        if thing in _CONVERSIONS:
            return _CONVERSIONS[thing](*args, **options)
        if thing in (np.take, np.take_along_axis):  # The first dispatches on its table alone.
            return call_function(thing, args, options)
        if args and table.takes_one_array_first(thing):  # It may come as a list.
            args = (as_array(args[0]), *args[1:])
        return thing(*args, **options)

    return call


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if (self._module is np.random and not isinstance(value, type)) or name in _SEEDED:
            return partial(_random, value, name)
        return stand_in_for(value) if is_numpys(value) else value


class _NdarrayType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.ndarray)

    def __call__(cls, *args: Any, **options: Any) -> Any:
        return on_the_host(np.ndarray, args, options)


class _Ndarray(metaclass=_NdarrayType):
    """Stands for `np.ndarray`, in `isinstance` and as a way to make an array."""


def _random(function: Any, name: str, *args: Any, **options: Any) -> Any:
    if name not in _SEEDED or all(seed is None for seed in (*args, *options.values())):
        raise UnsupportedError(
            f"np.random.{name} would give every replay the same numbers; pass them as an argument"
        )
    return on_the_host(function, args, options)


def _array(a: Any, dtype: Any = None, *, copy: bool | None = True, order: str | None = "K") -> Any:
    array = as_array(a)
    if array.is_scalar:
        array = np.copy(array)
    array = array.astype(array.dtype if dtype is None else dtype, copy=False)
    if copy:
        return array.copy(order or "K")
    if order not in ("C", "F"):
        return array
    if not array.contents.has_known_strides:
        return Traced(Alias(array.value, array.contents), array.dtype)
    return array if array.contents.layout.flags[order] else array.copy(order)


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(_asarray(fill_value, dtype), shape).copy()


_CONVERSIONS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda a, dtype=None: np.atleast_1d(_asarray(a, dtype, "C")),
    np.full: _full,
}
