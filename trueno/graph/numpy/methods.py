"""The operators and methods of an array, for classes that answer NumPy's dispatch protocols."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from trueno.core.errors import InvalidTypeError


def _binary(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(self: Any, other: Any) -> Any:
        declines = getattr(other, "__array_ufunc__", True) is None
        return NotImplemented if declines else ufunc(self, other)

    return forward, lambda self, other: ufunc(other, self)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


class ArrayMethods:
    """Each calls NumPy's function of the same meaning. `==` is left to the class."""

    shape: tuple[int, ...]

    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod)
    __pow__, __rpow__ = _binary(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __lt__, __le__ = _method(np.less), _method(np.less_equal)
    __gt__, __ge__ = _method(np.greater), _method(np.greater_equal)
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)

    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    var, std = _method(np.var), _method(np.std)
    max, min = _method(np.max), _method(np.min)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    argsort, searchsorted = _method(np.argsort), _method(np.searchsorted)
    astype, clip, round = _method(np.astype), _method(np.clip), _method(np.round)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat, dot = _method(np.take), _method(np.repeat), _method(np.dot)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    __getitem__: Callable[..., Any]

    def copy(self: Any) -> Any:
        return np.copy(self)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def reshape(self: Any, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self: Any, *axes: Any) -> Any:
        if len(axes) == 1 and not isinstance(axes[0], int):
            return np.transpose(self, axes[0])
        return np.transpose(self, axes or None)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))
