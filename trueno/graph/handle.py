"""`NodeId`: the handle of a tensor in a graph, which acts as an array and queues ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from trueno.core.errors import InvalidTypeError
from trueno.graph.custom import CustomOp
from trueno.graph.methods import OpMethods
from trueno.graph.numpy import indexing, table, ufuncs
from trueno.graph.numpy.methods import ArrayMethods
from trueno.graph.numpy.products import TransposedWeights
from trueno.graph.value import Value, graph_behind
from trueno.quant.formats import is_packed


class NodeId(Value, ArrayMethods):
    """A tensor that is not computed yet. Operators, indexing and NumPy's functions queue ops on it,
    and so do the methods of a graph: `x.relu()` is `g.relu(x)`.

    `==` compares handles, and `np.equal` values. `int(x)` is the index of its node.
    """

    @property
    def T(self) -> Any:
        """The axes reversed. Of packed weights, it can only be multiplied: `x @ w.T`."""
        return TransposedWeights(self) if is_packed(self.dtype) else self.transpose()

    def __getitem__(self, key: object) -> Any:
        return indexing.getitem(self, key)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(OpMethods, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(getattr(OpMethods(graph_behind(self)), name), self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.call(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if isinstance(function, CustomOp):
            inputs = [table.tensor(x, self) for x in args]
            return OpMethods(graph_behind(self)).apply(function, *inputs, **options)
        return table.call(function, args, options)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float | np.floating | np.ndarray):
            raise InvalidTypeError("== compares handles; np.equal(a, b) compares their values")
        return super().__eq__(int(other) if isinstance(other, np.integer) else other)

    __hash__ = Value.__hash__

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise InvalidTypeError(f"{self!r} never changes; x.scatter(key, value) makes a new one")

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise InvalidTypeError(
            f"{self!r} is a handle, not a value: execute its batch and read() it, "
            "or make it an output of its graph"
        )

    __array__ = __bool__ = __float__ = __complex__ = __contains__ = _refuse
