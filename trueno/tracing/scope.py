"""A copy of a function that sees `Traced` arrays wherever it would have seen NumPy's own.

NumPy's dispatch protocols leave out `table[traced]`. So the copy's globals and closure hold
stand-ins: for arrays, for NumPy, and for the user's other functions, which are copied in turn.
"""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from trueno.tracing import namespace
from trueno.tracing.code import content_of, is_users, names_in, written_function
from trueno.tracing.numbers import plain
from trueno.tracing.traced import Traced, of_array
from trueno.tracing.typed import is_known


class Scope:
    def __init__(self) -> None:
        #: By the id of the real thing, which is kept so that no other gets that id.
        self._stand_ins: dict[int, tuple[object, Any]] = {}
        #: For each copied function: its real globals, what the copy began with, and the copy's.
        self._globals: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []
        #: For each variable of a closure that has a stand-in: the real cell, that, and the copy's.
        self._cells: list[tuple[CellType, object, CellType]] = []

    def copy_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, MethodType):
            return MethodType(self.copy_of(function.__func__), function.__self__)
        if isinstance(function, partial):
            return partial(self.copy_of(function.func), *function.args, **function.keywords)
        if not isinstance(function, FunctionType):
            return function
        names, real_cells = dict(function.__globals__), function.__closure__ or ()
        cells = [
            CellType() if _needs_stand_in(content_of(cell), function) else cell
            for cell in real_cells
        ]
        copy = FunctionType(function.__code__, names, function.__name__, None, tuple(cells))
        self._stand_ins[id(function)] = function, copy

        def stand_in(value: object, name: str = "a default") -> Any:
            return self._stand_in(value, name) if _needs_stand_in(value, function) else value

        for name in names_in(function.__code__) & names.keys():
            names[name] = stand_in(names[name], f"the global {name}")
        for name, real, cell in zip(function.__code__.co_freevars, real_cells, cells, strict=True):
            if cell is not real:
                cell.cell_contents = stand_in(real.cell_contents, f"the outer variable {name}")
                self._cells.append((real, cell.cell_contents, cell))
        copy.__defaults__ = tuple(map(stand_in, function.__defaults__ or ()))
        copy.__kwdefaults__ = {k: stand_in(v) for k, v in (function.__kwdefaults__ or {}).items()}
        self._globals.append((function.__globals__, dict(names), names))
        return copy

    def close(self) -> None:
        """Passes on what the copies have assigned to their globals and outer variables."""
        for real, before, after in self._globals:
            for name, value in after.items():
                if name not in before or before[name] is not value:
                    real[name] = _real(value)
        for real_cell, first, cell in self._cells:
            if content_of(cell) is not first:
                real_cell.cell_contents = _real(content_of(cell))

    def _stand_in(self, value: Any, name: str) -> Any:
        if namespace.is_numpys(value):
            return namespace.stand_in_for(value)
        value = written_function(value)
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)][1]
        if not isinstance(value, np.ndarray):
            return self.copy_of(value)
        self._stand_ins[id(value)] = value, of_array(value, outsider=name)
        return self._stand_ins[id(value)][1]


def _needs_stand_in(value: object, user: FunctionType) -> bool:
    if isinstance(value, Traced):
        return False
    value = written_function(value)
    if isinstance(value, FunctionType) and not namespace.is_numpys(value):
        return is_users(value.__code__, value.__globals__) or value.__globals__ is user.__globals__
    return isinstance(value, np.ndarray) or namespace.is_numpys(value)


def _real(value: object) -> Any:
    return value.value if isinstance(value, Traced) and is_known(value) else plain(value)
