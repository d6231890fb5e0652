"""`Surroundings`: all that a function can read besides its inputs, and whether that has changed.

A trace holds those things as constants. They are found by following the names in the function's
code through its globals, its closure and its other arguments, into containers and objects.
"""

import dis
import io
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.runtime.buffer import Buffer
from trueno.tracing import code, namespace, trees
from trueno.tracing.numbers import plain
from trueno.tracing.traced import Traced
from trueno.tracing.typed import is_known

#: Arrays up to this size are compared at each call with what they held when they were traced.
WATCHED_BYTES = 2**20
_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
#: How often a function has updated each `Buffer` in place.
UPDATES: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()
#: Methods that run without being named.
_UNNAMED = {"__call__", "__getitem__"}


@dataclass
class _Slot:
    """A variable, an attribute or an entry of a dict."""

    name: object
    read: Callable[[], Any]
    write: Callable[[Any], None]
    held: Any

    def is_unchanged(self) -> bool:
        return _is_same(self.read(), self.held)


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))


@dataclass
class _Container:
    """A list, a set, or the keys of a dict."""

    found: Any
    held: list[Any]

    def is_unchanged(self) -> bool:
        return len(self.found) == len(self.held) and all(map(_is_same, self.found, self.held))


class Surroundings:
    def __init__(self, function: Callable[..., Any], constants: Iterable[object]) -> None:
        self.arrays: list[np.ndarray | Buffer] = []
        #: The globals and attributes that the user's code names.
        self.names = set(_UNNAMED)
        self._functions: list[FunctionType] = []
        self._slots: list[_Slot] = []
        self._containers: list[_Container] = []
        #: For each array and each generator, whether it is still the same.
        self._states: list[Callable[[], bool]] = []
        #: By id. Holding them keeps their ids from being used again.
        self._seen: dict[int, object] = {}
        self._waiting = [function, *constants]
        self._objects: list[tuple[object, set[str]]] = []
        # Each function that is found may name more attributes of the objects found before it.
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for found, followed in self._objects:
                self._follow_attributes(found, self.names - followed)
                followed |= self.names

    def are_unchanged(self) -> bool:
        return (
            all(slot.is_unchanged() for slot in self._slots)
            and all(container.is_unchanged() for container in self._containers)
            and all(check() for check in self._states)
        )

    def settle(self) -> None:
        """After the trace. What the function rebinds itself, such as a count of calls, is dropped.

        An array or a generator that it has changed stays, so that the next call traces again.
        """
        changed = [slot for slot in self._slots if not slot.is_unchanged()]
        carried = [x for x in changed if _is_data(x.held) and not is_known([x.read()])]
        for slot in carried:
            slot.write(slot.held)
        if carried:
            raise UnsupportedError(
                f"{self._assignment_to(carried[0].name)}it keeps a result in {carried[0].name!r} "
                "for later calls, which a replay would not do; return it, and pass it back in"
            )
        # A number that it has stored must be stored again when it is another.
        filled = [x.found for x in self._containers if not x.is_unchanged()]
        trees.mapped(plain, [filled, [slot.read() for slot in changed]])
        self._slots = [slot for slot in self._slots if slot.is_unchanged()]
        self._containers = [x for x in self._containers if x.is_unchanged()]

    def _visit(self, value: Any) -> None:
        value = code.written_function(value)
        if isinstance(value, (*_PLAIN, Traced)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        match value:
            case np.ndarray():
                self.arrays.append(value)
                if value.nbytes <= WATCHED_BYTES:
                    self._watch_state(lambda: (value.shape, value.tobytes()))
            case Buffer():
                self.arrays.append(value)
                self._watch_state(partial(UPDATES.get, value))
            case bytearray():
                self._watch_state(partial(bytes, value))
            case _ if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                self._watch_state(partial(pickle.dumps, value))
            case Iterator() | random.SystemRandom() if not isinstance(value, io.IOBase):
                self._states.append(lambda: False)  # Nothing tells whether it has been used.
            case dict():
                self._watch_items(value)
                for key in value:
                    self._watch_entry(value, key)
            case list() | set() | deque():
                self._watch_items(value)
            case tuple():
                self._waiting += value
            case MethodType():
                self._waiting += [value.__self__, value.__func__]
            case BuiltinMethodType() if isinstance(value.__self__, _GENERATORS):
                self._waiting.append(value.__self__)
            case partial():
                self._waiting += [value.func, value.args, value.keywords]
            case property():
                self._waiting.append(value.fget)
            case staticmethod() | classmethod():
                self._waiting.append(value.__func__)
            case FunctionType():
                self._visit_function(value)
            case _ if not namespace.is_numpys(value):
                self._objects.append((value, set()))

    def _visit_function(self, function: FunctionType) -> None:
        # The first is the traced function, even if it comes from an installed package.
        is_beside = not self._functions or function.__globals__ is self._functions[0].__globals__
        if not (is_beside or code.is_users(function.__code__, function.__globals__)):
            return
        self._functions.append(function)
        names = code.names_in(function.__code__)
        self.names |= names
        for name in names & function.__globals__.keys():
            self._watch_entry(function.__globals__, name)
        cells: Sequence[CellType] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            write = partial(setattr, cell, "cell_contents")
            self._watch(name, partial(code.content_of, cell), write)
        self._waiting += [function.__defaults__, function.__kwdefaults__]

    def _follow_attributes(self, found: object, names: set[str]) -> None:
        classes = found.__mro__ if isinstance(found, type) else type(found).__mro__
        for name in names:
            spaces = [getattr(found, "__dict__", {}), *map(vars, classes)]
            holders = [space for space in spaces if name in space]
            if not holders:
                continue
            if isinstance(holders[0][name], MemberDescriptorType):
                read = partial(getattr, found, name, None)
            else:
                read = partial(_first_entry, spaces, name)
            self._watch(name, read, partial(setattr, found, name))

    def _watch(self, name: object, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._slots.append(_Slot(name, read, write, read()))
        self._waiting.append(read())

    def _watch_entry(self, entries: dict[Any, Any], key: object) -> None:
        self._watch(key, partial(entries.get, key), partial(entries.__setitem__, key))

    def _watch_items(self, container: Any) -> None:
        self._containers.append(_Container(container, list(container)))
        self._waiting += container

    def _watch_state(self, read: Callable[[], object]) -> None:
        state = read()
        self._states.append(lambda: read() == state)

    def _assignment_to(self, name: object) -> str:
        """Where the user's code assigns it, as the start of a message."""
        for function in self._functions:
            for step in dis.get_instructions(function):
                if step.opname.startswith("STORE_") and step.argval == name and step.positions:
                    return f"{code.place_in(function.__code__, step.positions.lineno or 0)}: "
        first = self._functions[0].__code__
        return f"{code.place_in(first, first.co_firstlineno)}: "


def _first_entry(spaces: Sequence[Any], name: str) -> Any:
    return next((space[name] for space in spaces if name in space), None)


def _is_data(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | int | float) and is_known([value])
