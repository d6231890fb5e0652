"""Kernels and ops that users write."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, dtype_for
from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.core.numbers import whole_number
from trueno.graph.rules import ANY
from trueno.quant.host import as_dtype, as_numbers


@dataclass(frozen=True, repr=False)
class Kernel:
    """One kernel, in the language of each backend that it serves.

    Buffers and scalars reach it by name. `threads` is the size of a workgroup or block.
    `numpy` takes them all but `out` as keywords, and returns the value of `out`.
    """

    name: str
    wgsl: str | None = field(default=None, kw_only=True)
    cuda: str | None = field(default=None, kw_only=True)
    numpy: Callable[..., Any] | None = field(default=None, kw_only=True, compare=False)
    threads: int = field(default=256, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidValueError(f"a kernel needs a name, not {self.name!r}")
        if not all(isinstance(source, str | None) for source in (self.wgsl, self.cuda)):
            raise InvalidTypeError(f"{self.name}: wgsl and cuda take source text")
        if not (self.numpy is None or callable(self.numpy)):
            raise InvalidTypeError(f"{self.name}: numpy takes a function")
        if not _languages(self):
            raise InvalidValueError(f"{self.name}: give at least one of wgsl, cuda and numpy")
        if not 1 <= whole_number("threads", self.threads) <= 1024:
            raise InvalidValueError(f"{self.name}: threads is {self.threads}, not 1 to 1024")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {' + '.join(_languages(self))})"


@dataclass(frozen=True, repr=False, kw_only=True)
class CustomOp(Kernel):
    """A kernel with a shape rule, which `apply` queues like any other op.

    `shape` maps the shapes of `inputs` to the result's. `grid` maps them to a count of
    workgroups; without it, there is a thread for each value of the result.
    """

    inputs: tuple[str, ...]
    shape: Callable[..., Iterable[int]]
    grid: Callable[..., int] | None = None
    dtype: str = "f32"

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (self.inputs,) if isinstance(self.inputs, str) else tuple(self.inputs)
        object.__setattr__(self, "inputs", names)
        if "out" in names or len(set(names)) < len(names):
            raise InvalidValueError(f"{self.name}: inputs {names} must differ, and not be 'out'")
        if not callable(self.shape):
            raise InvalidTypeError(f"{self.name}: shape takes a function of the inputs' shapes")
        if self.dtype not in ANY:
            raise InvalidValueError(f"{self.name}: dtype is {self.dtype!r}, not in {list(ANY)}")

    def __call__(self, /, *inputs: Any, **scalars: float) -> Any:
        """Queues it, inside `jit` or on handles. On NumPy's own arrays, `numpy` computes it."""
        for x in inputs:
            dispatch = getattr(type(x), "__array_function__", None)
            if dispatch not in (None, np.ndarray.__array_function__):
                return x.__array_function__(self, (type(x),), inputs, scalars)
        if self.numpy is None:
            raise UnsupportedError(f"{self.name} has no numpy= source, so it runs only on a device")
        if len(inputs) != len(self.inputs):
            raise InvalidValueError(
                f"{self.name}: takes the inputs {self.inputs}, not {len(inputs)}"
            )
        arrays = [as_dtype(x, dtype_for(as_numbers(x).dtype)) for x in inputs]
        result = self.numpy(**dict(zip(self.inputs, arrays, strict=True)), **scalars)
        return np.asarray(result, DTYPES[self.dtype].numpy)


def _languages(kernel: Kernel) -> list[str]:
    return [name for name in ("wgsl", "cuda", "numpy") if getattr(kernel, name)]
