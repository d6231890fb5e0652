"""The table of ONNX's ops, each of which is a function in NumPy's words.

So one function computes on the host when all its inputs are there, and otherwise queues device ops.
Its positional parameters are the op's inputs, and attributes arrive by name, with the schema's
defaults. A parameter's annotation may ask for more than an array or a handle:

- `Int`, `Ints`, `Float` and `Floats`: the value, even if it takes a cut to read it back;
- `Typed`: the element type as well;
- `Call`, in the first place: the node that is being run.

A result gets its element type from the schema. Where that does not tell, return a `Typed`.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

import numpy as np

from trueno.core.symbols import Size
from trueno.graph.numpy.table import first_handle, tensor
from trueno.graph.op import Op, Tensor
from trueno.graph.ops.indexing import Arange
from trueno.graph.ops.rows import AlongRows
from trueno.onnx.elements import Element, Typed, is_handle
from trueno.onnx.trace import Trace

F = TypeVar("F", bound=Callable[..., Any])


def _whole(number: Any) -> Any:
    return number if isinstance(number, Size) else int(number)


Int: TypeAlias = Annotated[int, lambda x: _whole(np.asarray(x).item())]
Ints: TypeAlias = Annotated[list[int], lambda x: [_whole(n) for n in np.ravel(x)]]
Float: TypeAlias = Annotated[float, lambda x: float(np.asarray(x).item())]
Floats: TypeAlias = Annotated[list[float], lambda x: [float(n) for n in np.ravel(x)]]


@dataclass(frozen=True)
class Subgraph:
    """A graph that is an attribute."""

    run: Callable[[Sequence[Typed]], list[Typed]]
    #: Of its outputs, where they are declared.
    elements: Sequence[Element | None]


@dataclass(frozen=True)
class Call:
    trace: Trace
    #: The opset in which this form of the op appeared.
    version: int
    #: Of the inputs, with None for one that is left out.
    elements: Sequence[Element | None]
    outputs: int

    def handle(self, x: Tensor) -> Tensor:
        return x if is_handle(x) else self.trace.constant(x)

    def number(self, size: Any) -> Tensor:
        """A size, which may be a symbol, in a form that handles can compute with."""
        return self.trace.constant(size, "i32") if isinstance(size, Size) else size

    def count_to(self, size: int) -> Tensor:
        """`np.arange` as a handle, which a size that is a symbol can have."""
        return self.trace.add(Arange((size,)), ())

    def for_one_output(self) -> "Call":
        return replace(self, outputs=1)

    def in_opset(self, version: int) -> "Call":
        return replace(self, version=version)


@dataclass(frozen=True)
class Parameter:
    #: From the value to the form that the function wants, if it needs the value.
    convert: Callable[[Any], Any] | None
    is_typed: bool

    @classmethod
    def of(cls, annotation: Any) -> "Parameter":
        choices = [annotation, *get_args(annotation)]
        converters = [x.__metadata__[0] for x in choices if hasattr(x, "__metadata__")]
        return cls(converters[0] if converters else None, Typed in choices)


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    #: The positions of the inputs from which an integer result can grow past its type's range.
    grows: Collection[int] = ()
    #: The attributes that it takes as `**settings`.
    settings: Collection[str] = ()

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def takes_call(self) -> bool:
        return any(x.annotation is Call for x in self.signature.parameters.values())

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        named = (x for x in self._listed if x.kind != x.VAR_KEYWORD)
        plain = dict.fromkeys(self.settings, Parameter.of(None))
        return plain | {x.name: Parameter.of(x.annotation) for x in named}

    @property
    def _listed(self) -> list[inspect.Parameter]:
        return list(self.signature.parameters.values())[self.takes_call :]

    @cached_property
    def _positional(self) -> list[Parameter]:
        return [self.parameters[x.name] for x in self._listed if x.kind < x.KEYWORD_ONLY]

    def accepts(self, count: int) -> bool:
        takes_many = any(x.kind == x.VAR_POSITIONAL for x in self._listed)
        return takes_many or count <= len(self._positional)

    def missing(self, count: int, attributes: Collection[str]) -> list[str]:
        """The parameters that neither so many inputs nor these attributes give."""
        needed = [
            (place, x)
            for place, x in enumerate(self._listed)
            if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        return [
            x.name
            for place, x in needed
            if (x.name not in attributes if x.kind == x.KEYWORD_ONLY else place >= count)
        ]

    def input(self, position: int) -> Parameter:
        """The last may stand for many."""
        return self._positional[min(position, len(self._positional) - 1)]


ALL = range(2**31)
OPERATORS: dict[str, Operator] = {}


def op(
    *names: str, grows: Collection[int] = (), settings: Collection[str] = ()
) -> Callable[[F], F]:
    def enter(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, grows, settings)))
        return function

    return enter


def together(*items: Tensor) -> list[Tensor]:
    """All as handles if one is, for functions that NumPy dispatches by their first argument."""
    if not any(is_handle(x) for x in items):
        return list(items)
    return [tensor(x, first_handle(items)) for x in items]


def apply(record: Op, *inputs: Tensor) -> Tensor:
    """A record that NumPy has no function for, on the host or the device."""
    both = together(*inputs)
    if not is_handle(both[0]):
        return record.numpy(*map(np.asarray, both))
    # Softmax and the norms have kernels for f32 alone, but their parts take f64.
    is_in_parts = isinstance(record, AlongRows) and both[0].dtype == "f64"
    return record.numpy(*both) if is_in_parts else record(*both)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    x, indices = together(x, indices)
    return np.take(x, indices, axis)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    x, indices = together(x, indices)
    return np.take_along_axis(x, indices, axis)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one of `rank` axes."""
    return values.reshape(values.size, *[1] * (rank - 1 - axis))
