"""`x[mask]`, whose length is not known before the run. It keeps all of `x`, beside the mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trueno.core.errors import OutOfRangeError, UnsupportedError
from trueno.graph.numpy.methods import ArrayMethods
from trueno.graph.ops.indexing import Require
from trueno.tracing.typed import Typed

_ADVICE = (
    "x[mask] has a length that is not known before the run, so on a device it can only go through "
    "elementwise functions, be reduced along that length, or be assigned under the same mask"
)
_EMPTY = "the largest or smallest of x[mask] needs a value, but their number is"
#: For each reduction, a value that does not change its result.
_NEUTRAL = {np.sum: False, np.any: False, np.count_nonzero: False, np.prod: True, np.all: True}


class Selection(ArrayMethods):
    def __init__(self, array: Any, mask: Any) -> None:
        """The axes of `mask` are the first of `array`, and stand for the one unknown axis."""
        self._array, self._mask = array.copy(), mask.copy()
        self.dtype, self.ndim = array.dtype, array.ndim - mask.ndim + 1

    def replaced(self, new: Any) -> Any:
        """The whole array, with `new` under the mask."""
        return np.where(self._column(self._array), self._whole(new), self._array)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple) or not all(isinstance(x, int | slice | None) for x in key):
            raise UnsupportedError(_ADVICE)
        if key[0] != slice(None):
            raise UnsupportedError(_ADVICE)
        return Selection(self._array[(*[slice(None)] * self._mask.ndim, *key[1:])], self._mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.signature or ufunc.nout > 1:
            raise UnsupportedError(_ADVICE)
        return Selection(ufunc(*map(self._whole, inputs)), self._mask)

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        named = dict(zip(("a", "axis"), args, strict=False)) | dict(options)
        axis = named.pop("axis", None)
        if len(args) > 2 or named.pop("a", None) is not self or named or axis not in (None, 0):
            raise UnsupportedError(_ADVICE)
        return self._reduced(function, None if axis is None else tuple(range(self._mask.ndim)))

    def __eq__(self, other: Any) -> Any:
        return np.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        return np.not_equal(self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(_ADVICE)

    def _reduced(self, function: Any, axes: tuple[int, ...] | None) -> Any:
        x = self._array
        is_in = np.broadcast_to(self._column(x), x.shape)
        if function in (np.mean, np.var, np.std):
            count = is_in.sum(axes).astype(x.dtype if x.dtype.kind == "f" else float)
            mean = np.where(is_in, x, 0).sum(axes) / count
            variance = np.where(is_in, np.square(x - mean), 0).sum(axes) / count
            return {np.mean: mean, np.var: variance, np.std: np.sqrt(variance)}[function]
        if function in (np.max, np.min):
            # NumPy refuses to choose from nothing. Any value that is there can stand for the rest.
            first = Require(_EMPTY)(self._mask.value.argmax(), self._mask.value.any())
            rows = x.reshape(self._mask.size, *x.shape[self._mask.ndim :])
            return function(np.where(is_in, x, rows.take(Typed(first, np.dtype(int)), 0)), axes)
        if function not in _NEUTRAL:
            raise UnsupportedError(_ADVICE)
        return function(np.where(is_in, x, _NEUTRAL[function]), axes)

    def _column(self, like: Any) -> Any:
        return self._mask.reshape(self._mask.shape + (1,) * (like.ndim - self._mask.ndim))

    def _whole(self, x: Any) -> Any:
        if isinstance(x, Selection) and x._mask.value == self._mask.value and x.ndim == self.ndim:
            return x._array
        if isinstance(x, Selection) or not (np.isscalar(x) or np.ndim(x) < self.ndim):
            raise UnsupportedError(_ADVICE)
        return x


def selected(array: Any, mask: Any, key: Any) -> Selection:
    first, *rest = key if isinstance(key, tuple) else [key]
    takes_all = (x is Ellipsis or (isinstance(x, slice) and x == slice(None)) for x in rest)
    if first is not mask or not all(takes_all):
        raise UnsupportedError("on a device, a mask must be the first index, and the only one")
    if mask.shape != array.shape[: mask.ndim]:
        raise OutOfRangeError(f"a mask of shape {mask.shape} does not fit shape {array.shape}")
    return Selection(array, mask)
