"""A copy of a function that sees `Traced` arrays wherever it would have seen NumPy's own.

NumPy's dispatch protocols leave out `table[traced]`, `np.zeros(n)[i] = traced` and
`np.asarray(traced)`. So the copy's globals and closure hold stand-ins: for arrays, for NumPy, and
for the user's other functions, which are copied in turn. Nothing outside the copy changes.
"""

import sysconfig
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.tracing import trees
from trueno.tracing.traced import Traced, as_array, call_function, is_known, on_the_host

#: Arrays up to this size are compared at each call with what they held when they were traced.
WATCHED_BYTES = 2**20
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_SEEDED = ("default_rng", "RandomState")


def is_users(code: CodeType, names: dict[str, Any]) -> bool:
    package = str(names.get("__name__")).partition(".")[0]
    return package not in ("trueno", "numpy") and not code.co_filename.startswith(_LIBRARIES)


class Scope:
    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[object, Any]] = {}
        self._copies: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        #: How to read again a name that the function uses, what it held, and its fingerprint.
        self._readers: list[tuple[Callable[[], object], object, object]] = []

    def copy_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, MethodType):
            return MethodType(self.copy_of(function.__func__), function.__self__)
        if isinstance(function, partial):
            return partial(self.copy_of(function.func), *function.args, **function.keywords)
        if not isinstance(function, FunctionType):
            return function
        names, old_cells = dict(function.__globals__), function.__closure__ or ()
        cells = [
            CellType() if self._needs_stand_in(_content(c), function) else c for c in old_cells
        ]
        copy = FunctionType(function.__code__, names, function.__name__, None, tuple(cells))
        self._stand_ins[id(function)] = function, copy

        def stand_in(value: object, name: str = "a default") -> Any:
            return self._stand_in(value, name) if self._needs_stand_in(value, function) else value

        for name in set(_names(function.__code__)) & names.keys():
            names[name] = stand_in(names[name], f"the global {name}")
            self._watch(partial(function.__globals__.get, name))
        for name, old, new in zip(function.__code__.co_freevars, old_cells, cells, strict=True):
            self._watch(partial(_content, old))
            if new is not old:
                new.cell_contents = stand_in(old.cell_contents, f"the outer variable {name}")
        copy.__defaults__ = tuple(map(stand_in, function.__defaults__ or ()))
        copy.__kwdefaults__ = {k: stand_in(v) for k, v in (function.__kwdefaults__ or {}).items()}
        self._copies.append((function.__globals__, dict(names), names))
        return copy

    def close(self) -> Callable[[], bool]:
        """After the trace. The result says whether the function would still see the same."""
        for real, before, after in self._copies:
            for name, value in after.items():
                if before.get(name, before) is not value and not isinstance(value, Traced):
                    real[name] = value
        # What the function changes itself, such as a count of calls, is no constant of it.
        steady = list(filter(_is_unchanged, self._readers))
        return lambda: all(map(_is_unchanged, steady))

    def _watch(self, read: Callable[[], object]) -> None:
        self._readers.append((read, read(), _fingerprint(read())))

    def _needs_stand_in(self, value: object, user: FunctionType) -> bool:
        value = getattr(value, "traced_function", value) if callable(value) else value
        if isinstance(value, FunctionType) and not _is_numpys(value):
            return (
                is_users(value.__code__, value.__globals__) or value.__globals__ is user.__globals__
            )
        return isinstance(value, np.ndarray) or _is_numpys(value)

    def _stand_in(self, value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            return self._stand_ins.setdefault(id(value), (value, Traced(value, owner=name)))[1]
        if _is_numpys(value):
            return _numpys(value)
        value = getattr(value, "traced_function", value)
        return (
            self._stand_ins[id(value)][1] if id(value) in self._stand_ins else self.copy_of(value)
        )


def _is_unchanged(watched: tuple[Callable[[], object], object, object]) -> bool:
    read, value, fingerprint = watched
    return read() is value and _fingerprint(value) == fingerprint


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is assigned later.
        return None


def _fingerprint(value: object) -> object:
    def mark(x: object) -> object:
        is_watched = isinstance(x, np.ndarray) and x.nbytes <= WATCHED_BYTES
        return x.tobytes() if isinstance(x, np.ndarray) and is_watched else id(x)

    try:
        return trees.frozen(mark, value)
    except RecursionError:
        return None


def _is_numpys(value: object) -> bool:
    """Whether it is a module or a function of NumPy's that would not dispatch, or not always."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "numpy"
    module = getattr(value, "__module__", None) if callable(value) else None
    is_theirs = isinstance(module, str) and module.partition(".")[0] == "numpy"
    return is_theirs and not isinstance(value, type | np.ufunc)


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if (self._module is np.random and not isinstance(value, type)) or name in _SEEDED:
            return partial(_random, value, name)
        if value is np.ndarray:
            return _AnyArray
        return _numpys(value) if _is_numpys(value) else value


class _AnyArrayType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.ndarray | Traced)


class _AnyArray(metaclass=_AnyArrayType):
    """Stands for `np.ndarray` in `isinstance`."""


def _random(function: Any, name: str, *args: Any, **options: Any) -> Any:
    if name not in _SEEDED or all(seed is None for seed in (*args, *options.values())):
        raise UnsupportedError(
            f"np.random.{name} would give every replay the same numbers; pass them as an argument"
        )
    return function(*args, **options)


def _numpys(thing: Any) -> Any:
    if isinstance(thing, ModuleType):
        return _Module(thing)

    @wraps(thing)
    def call(*args: Any, **options: Any) -> Any:
        if is_known((args, options)):
            return on_the_host(thing, args, options)
        if thing in _CONVERSIONS:
            return _CONVERSIONS[thing](*args, **options)
        if thing in (np.take, np.take_along_axis):  # The first dispatches on its table alone.
            return call_function(thing, args, options)
        return thing(*args, **options)

    return call


def _converted(a: Any, dtype: Any = None, *, copy: bool | None = None, order: object = None) -> Any:
    array = as_array(a)
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(_converted(fill_value, dtype), shape).copy()


_CONVERSIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.asarray, np.asanyarray, np.ascontiguousarray), _converted),
    np.array: partial(_converted, copy=True),
    np.full: _full,
}
