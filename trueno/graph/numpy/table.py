"""The table of NumPy's functions that queue ops, and the conversions that they all begin with."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trueno.core.dtypes import DTYPES, dtype_for, promoted
from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops.elementwise import Cast
from trueno.graph.ops.layout import Broadcast, Reshape
from trueno.graph.value import Resident, Value, graph_behind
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


def argument(function: Any, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """What a call gives for one parameter, or None."""
    return options.get(
        name, dict(zip(FUNCTIONS[function][1].parameters, args, strict=False)).get(name)
    )


def _plain(signature: inspect.Signature) -> str:
    return f"({', '.join(signature.parameters)})"


def dtype_of(x: object) -> str:
    return x.dtype if isinstance(x, Value | Resident) else dtype_for(as_numbers(x).dtype)


def tensor(x: object, like: Tensor, dtype: str | None = None) -> Tensor:
    """`x` as a handle in the graph of `like`, converted to `dtype` if that is given."""
    if isinstance(x, Resident):
        x = graph_behind(like).constant(x)
    if isinstance(x, Value):
        return x if dtype in (None, x.dtype) else Cast(str(dtype))(x)
    if isinstance(x, int) and dtype == "f32":  # It may be too large for NumPy's integers.
        x = float(x)
    return graph_behind(like).constant(x, dtype or dtype_of(x))


def first_handle(items: Sequence[object]) -> Tensor:
    return next(x for x in items if isinstance(x, Value))


def alike(items: Sequence[object], like: Tensor = None) -> list[Tensor]:
    """Handles of one dtype."""
    like = first_handle(items) if like is None else like
    names = [dtype_of(x) for x in items]
    dtype = promoted(names) if all(name in DTYPES for name in names) else None
    return [tensor(x, like, dtype) for x in items]


def as_floats(x: Tensor) -> Tensor:
    return tensor(x, x, "f32")


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def stretched(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Broadcast(shape)(x)


def filled(like: Tensor, shape: Shape, value: object, dtype: str) -> Tensor:
    return stretched(tensor(np.asarray(value), like, dtype), shape)
