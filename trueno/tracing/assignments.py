"""NumPy's functions that change their first argument, as the assignments that they stand for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.graph.rules import axis_index, require


def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    if where is True:
        dst[...] = src
    else:
        dst.replace_where(where, src)


def _fill_diagonal(a: Any, val: Any) -> None:
    require(a.ndim == 2, f"np.fill_diagonal: on a device it takes a matrix, not shape {a.shape}")
    along = val if np.ndim(val) == 0 else np.pad(val, (0, a.shape[1] - min(a.shape)))
    a.replace_where(np.eye(a.shape[0], a.shape[1], dtype=bool), along)


def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    key: list[Any] = list(np.indices(arr.shape, sparse=True))
    key[axis_index(axis, arr.shape)] = indices
    arr[tuple(key)] = values


ASSIGNMENTS: dict[Any, Callable[..., None]] = {
    np.copyto: _copyto,
    np.fill_diagonal: _fill_diagonal,
    np.put_along_axis: _put_along_axis,
}
