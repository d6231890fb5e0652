"""`Op`: the one record of an op, and the kinds of it whose kernels are generated."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, dataclass_transform

from numpy.typing import NDArray

from trueno.core.expr import ORIGIN, Expr, Place
from trueno.core.numbers import check_fields
from trueno.graph.rules import broadcast, common_dtype
from trueno.graph.value import Result, Spec, graph_behind

Array: TypeAlias = NDArray[Any]
#: For front ends, which pass handles and NumPy's arrays alike through NumPy's functions. NumPy's
#: annotations say that those return arrays, so no type fits. Ops use `graph/tensor.py`.
Tensor: TypeAlias = Any

#: Every record, by name.
RECORDS: dict[str, type["Op"]] = {}
#: The most inputs of an op that takes a list.
MANY = 4096


@dataclass_transform(frozen_default=True)
class Op:
    """A subclass is an op, and an instance holds its attributes, which are dataclass fields.

    It has a `rule`, a `numpy` meaning, and either a kernel or a way to `decompose`. Calling it on
    handles queues it.
    """

    #: From the class's name, unless it is given.
    name: ClassVar[str]
    #: The fewest and the most inputs.
    arity: ClassVar[tuple[int, int]] = (1, 1)

    #: Whether a value of the result needs only the same place in each input, after broadcasting.
    keeps_places: ClassVar[bool] = False
    #: Whether its kernel can find a value out of range, which takes a buffer to report in.
    checks: ClassVar[bool] = False

    #: Checks the inputs' `Spec`s, and returns a `Result`, or a list of them.
    rule: ClassVar[Callable[..., Result | list[Result]]]
    #: The result, or a tuple of them, at the precision of the input arrays.
    numpy: ClassVar[Callable[..., Any]]
    #: The same from other ops on the input handles, for a dispatcher that declines this one.
    decompose: ClassVar[Callable[..., Any] | None] = None

    def __init_subclass__(cls, abstract: bool = False) -> None:
        # Most ops add no field, and making a dataclass of each would slow every import.
        if inspect.get_annotations(cls) or not is_dataclass(cls):
            dataclass(frozen=True)(cls)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if not abstract:
            RECORDS[cls.name] = cls

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def label(self) -> str:
        return self.name

    @property
    def writes(self) -> tuple[int, ...]:
        """The positions of the inputs that it changes, so that no pass may drop or move it."""
        return ()

    def __call__(self, *inputs: object) -> Any:
        """The handle of the result, or a tuple of them if the rule gives a list."""
        return graph_behind(*inputs).add(self, inputs)


class Operand(Spec, Protocol):
    """An input inside a kernel: a buffer, or the op that would have filled one."""

    def __getitem__(self, at: Place) -> Expr: ...


class Indexed(Op, abstract=True):
    """An op that can say what any one value of its result is, and so fuses into its readers."""

    #: Whether it only picks values, which costs so little that every reader does it for itself.
    is_view: ClassVar[bool] = False
    #: From a `Place` in the result and the `Operand`s.
    element: ClassVar[Callable[..., Expr]]


def spread(x: Operand, at: Place) -> Expr:
    """The value of `x` that broadcasts to `at`."""
    own = zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
    return x[tuple(ORIGIN if size == 1 else index for index, size in own)]


class Map(Indexed, abstract=True):
    """An elementwise op, whose inputs broadcast and share a dtype."""

    takes: ClassVar[tuple[str, ...]] = ("f32",)
    #: The result's dtype, if it is not the inputs'.
    gives: ClassVar[str | None] = None
    #: From an `Expr` for each input.
    formula: ClassVar[Callable[..., Expr]]
    keeps_places = True

    def rule(self, *inputs: Spec) -> Result:
        dtype = common_dtype(inputs, self.takes)
        return Result(broadcast(*(x.shape for x in inputs)), self.gives or dtype)

    def element(self, at: Place, *inputs: Operand) -> Expr:
        return self.formula(*(spread(x, at) for x in inputs))


State: TypeAlias = tuple[Expr, ...]


class Reduction(Op, abstract=True):
    """Each value of the result combines one term for each step through a window.

    Terms are combined in any order and grouping. A state has several parts if one is too few.
    """

    #: The window's shape, from the inputs' `Spec`s.
    window: ClassVar[Callable[..., tuple[int, ...]]]
    #: A `State`, from a `Place` in the result, a `Place` in the window, and the `Operand`s.
    term: ClassVar[Callable[..., State]]

    def start(self, dtype: str) -> State:
        """The state that changes no other, for a first input of `dtype`."""
        raise NotImplementedError

    def combine(self, a: State, b: State) -> State:
        raise NotImplementedError

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        """The result, of `dtype`, after all `count` steps."""
        return state[0]


class FurtherResult(Op, abstract=True):
    """Stands in a graph for a result of its input's op other than the first. It runs nothing."""

    name = "result"
