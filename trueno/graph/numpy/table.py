"""The table of NumPy's functions that queue ops, and the conversions that they all begin with."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS, dtype_for
from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops.elementwise import Cast
from trueno.graph.ops.layout import Broadcast, Reshape
from trueno.graph.value import Resident, Value, graph_behind
from trueno.quant.formats import is_packed
from trueno.quant.host import Shape, as_numbers

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """An implementation has NumPy's names for the arguments that it takes. Others are refused."""

    def enter(implementation: F) -> F:
        entry = implementation, inspect.signature(implementation)
        FUNCTIONS.update(dict.fromkeys(functions, entry))
        return implementation

    return enter


def call(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
    if function not in FUNCTIONS:
        raise UnsupportedError(f"{name} has no op, so it cannot run on a device")
    implementation, signature = FUNCTIONS[function]
    options = {key: v for key, v in options.items() if key in signature.parameters or v is not None}
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        raise UnsupportedError(f"{name} on a device takes {_plain(signature)}: {error}") from None
    return implementation(*args, **options)


def arguments(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """What a call that has succeeded gives, by the names of the parameters."""
    _, signature = FUNCTIONS[function]
    taken = {name: value for name, value in options.items() if name in signature.parameters}
    return dict(signature.bind(*args, **taken).arguments)


def takes_one_array_first(function: Any) -> bool:
    """NumPy calls such a parameter `a`."""
    return function in FUNCTIONS and next(iter(FUNCTIONS[function][1].parameters)) == "a"


def _plain(signature: inspect.Signature) -> str:
    return f"({', '.join(signature.parameters)})"


def types_of(*items: object) -> frozenset[str]:
    """The element types that a call on `items`, one of which is a handle, may compute in."""
    own = {x.dtype for x in items if isinstance(x, Value | Resident)}
    return frozenset(own.union(graph_behind(*items).types))


def dtype_in(like: Tensor, given: Any) -> str:
    """The element type that stands for NumPy's dtype `given` beside the handle `like`."""
    return dtype_for(given, types_of(like))


def promotion_type(x: object, types: frozenset[str]) -> Any:
    """What NumPy is to see of `x` in choosing a type: a dtype, or a Python number's weak class."""
    if type(x) in (int, float):
        return type(x)
    name = x.dtype if isinstance(x, Value | Resident) else dtype_for(as_numbers(x).dtype, types)
    return np.dtype(DTYPES[DTYPES[name].computed_as or name].numpy)


def tensor(x: object, like: Tensor, dtype: str | None = None) -> Tensor:
    """`x` as a handle in the graph of `like`, converted to `dtype` if that is given."""
    if isinstance(x, Resident):
        x = graph_behind(like).constant(x)
    if isinstance(x, Value):
        return x if dtype in (None, x.dtype) else Cast(str(dtype))(x)
    if isinstance(x, int) and dtype in FLOATS:  # It may be too large for NumPy's integers.
        x = float(x)
    return graph_behind(like).constant(x, dtype or dtype_in(like, as_numbers(x).dtype))


def cast(x: object, like: Tensor, dtype: str) -> Tensor:
    """As `tensor`, but a constant is converted as `astype` would do it, and not refused."""
    return tensor(tensor(x, like), like, dtype)


def computable(x: Tensor) -> Tensor:
    """In the type that ops compute on it in, which for a small type is another."""
    return tensor(x, x, DTYPES[x.dtype].computed_as)


def first_handle(items: Sequence[object]) -> Tensor:
    return next(x for x in items if isinstance(x, Value))


def alike(items: Sequence[object], like: Tensor = None) -> list[Tensor]:
    """Handles of one dtype, which NumPy's rules of promotion choose."""
    like = first_handle(items) if like is None else like
    if any(isinstance(x, Value | Resident) and is_packed(x.dtype) for x in items):
        return [tensor(x, like) for x in items]  # The op's rule says what is wrong.
    types = types_of(like, *items)
    kinds = [promotion_type(x, types) for x in items]
    common = np.result_type(*(kind(0) if isinstance(kind, type) else kind for kind in kinds))
    return [tensor(x, like, dtype_for(common, types)) for x in items]


def as_floats(x: Tensor) -> Tensor:
    """Integers and booleans become the widest floats that the graph has."""
    x = x if is_packed(x.dtype) else computable(x)
    return x if x.dtype in FLOATS else tensor(x, x, dtype_in(x, float))


def floats_beside(*items: object) -> list[Tensor]:
    """Handles of one float type, for a function whose result is a float whatever it is given."""
    return [as_floats(x) for x in alike(items)]


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def stretched(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Broadcast(shape)(x)


def filled(like: Tensor, shape: Shape, value: object, dtype: str) -> Tensor:
    return stretched(tensor(np.asarray(value), like, dtype), shape)
