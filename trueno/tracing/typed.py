"""NumPy's calls on values that carry NumPy's dtypes. Views and assignments are left to `Traced`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, dtype_for
from trueno.core.errors import InvalidTypeError
from trueno.graph.custom import CustomOp
from trueno.graph.numpy import indexing, table, ufuncs
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import Require
from trueno.graph.value import Value
from trueno.tracing import dtypes, trees
from trueno.tracing.dtypes import DType
from trueno.tracing.numbers import Number, plain

#: Among their arguments, those that are only computed with.
_DATA_ARGUMENTS: dict[Any, slice] = {
    np.where: slice(1, 3),
    np.clip: slice(0, 3),
    np.full_like: slice(0, 2),
}


class Typed:
    """A handle or a real array, and the dtype that it would have in NumPy."""

    def __init__(self, value: Any, dtype: DType) -> None:
        self._value, self.dtype = value, dtype

    @property
    def value(self) -> Any:
        return self._value


def values_in(tree: Any) -> Any:
    return trees.mapped(lambda x: x.value if isinstance(x, Typed) else plain(x), tree)


def handle_in(tree: Any) -> Tensor | None:
    values = (x.value if isinstance(x, Typed) else x for x in trees.leaves(tree))
    return next((x for x in values if isinstance(x, Value)), None)


def is_known(tree: Any) -> bool:
    """Whether nothing in it waits for the device."""
    return handle_in(tree) is None


def converted(x: Any, dtype: DType) -> Typed:
    if dtype.kind not in "biuf" and not is_known(x):
        raise InvalidTypeError(f"expected real numbers, but the result would be {dtype}")
    if isinstance(x, Number):
        x = _as_input(x, dtype)
    if isinstance(x, Typed) and x.dtype == dtype:
        return x
    if is_known(x):
        return Typed(np.asarray(values_in(x)).astype(dtype), dtype)
    # A negative number becomes a huge one, which may not fit the device.
    estimate = x.value if dtype.kind == "u" and x.dtype.kind == "i" else None
    return Typed(dtypes.held_to(x.value, dtype, estimate), dtype)


def _as_input(number: Number, dtype: DType) -> Any:
    """Narrow integers are left to NumPy's rules for constants, and so is a float made whole."""
    is_whole = dtype in (np.int32, np.int64) and isinstance(number, int | np.integer)
    if is_whole or dtype in (np.float32, np.float64):
        handle = number.tape.handle(number, dtype)
        if handle is not None:
            return Typed(handle, dtype)
    return plain(number)


def with_numbers_as_inputs(ufunc: np.ufunc, inputs: Sequence[Any]) -> list[Any]:
    """An integer beside known arrays stays a constant, since such results serve as indices."""
    if not any(isinstance(x, Number) for x in inputs):
        return list(inputs)
    taken = []
    for x, dtype in zip(inputs, dtypes.of_ufunc(ufunc, inputs), strict=False):
        if not isinstance(x, Number):
            taken.append(x)
        elif isinstance(x, int | np.integer) and is_known(inputs):
            taken.append(plain(x))
        else:
            taken.append(_as_input(x, dtype))
    return taken


def of_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]
) -> list[Typed]:
    """Its results, for inputs of which some wait for the device."""
    if method in ("reduce", "accumulate"):
        loop = dtypes.of_ufunc(ufunc, [inputs[0], inputs[0]])
    else:
        loop = dtypes.of_ufunc(ufunc, inputs)
        compares = loop[-1].kind == "b"
        inputs = [_operand(x, dtype, compares) for x, dtype in zip(inputs, loop, strict=False)]

    def compute(values: Sequence[Any]) -> Tensor:
        return ufuncs.call(ufunc, method, values, values_in(options))

    def in_floats(floats: Sequence[Any]) -> Tensor:
        return dtypes.ON_FLOATS[ufunc](*floats) if ufunc in dtypes.ON_FLOATS else compute(floats)

    result = compute(values_in(inputs))
    results = result if ufunc.nout > 1 else [result]
    return [
        _held(ufunc, value, dtype, inputs, in_floats)
        for value, dtype in zip(results, loop[ufunc.nin :], strict=True)
    ]


def _operand(x: Any, dtype: DType, compares: bool) -> Any:
    """Python's numbers stay as they are, so that `x ** 2` is seen to be a product."""
    if type(x) in (int, float):
        if dtype.kind in "iu" and not compares:
            dtype.type(x)  # It raises NumPy's error for a number that does not fit.
        return float(np.float16(x)) if dtype == np.float16 else x
    return converted(x, dtype)


def of_function(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Its result, with a `Typed` for each array."""
    if isinstance(function, CustomOp):
        return _of_custom_op(function, args, options)
    args = _with_data_as_inputs(function, list(args))
    named = values_in(options)
    result = table.call(function, values_in(args), named)
    if function in (np.meshgrid, np.broadcast_arrays):
        return tuple(Typed(x, np.result_type(given)) for x, given in zip(result, args, strict=True))
    arguments = table.arguments(function, args, options)
    if function is np.histogram:
        return _of_histogram(result, arguments)

    def in_floats(floats: Sequence[Any]) -> Tensor:
        untyped = {name: value for name, value in named.items() if name != "dtype"}
        return table.call(function, floats, untyped)

    def typed(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        if (asked := arguments.get("dtype")) is not None:
            return _held(function, value, np.dtype(asked), args, in_floats)
        dtype = dtypes.of_function(function, arguments, value.dtype)
        return _held(function, value, dtype, args, in_floats)

    return trees.mapped(typed, result)


def _of_custom_op(op: CustomOp, args: Sequence[Any], scalars: Mapping[str, Any]) -> Typed:
    """Its kernel is written for the basic types, whatever the device has besides."""
    like = handle_in(args)
    inputs = []
    for x in args:
        dtype = x.dtype if isinstance(x, Typed) else np.asarray(x).dtype
        basic = dtype_for(dtype)
        value = table.tensor(x.value if isinstance(x, Typed) else np.asarray(x), like)
        narrow = table.tensor(value, like, basic)
        if value.dtype == "i64":
            fits = np.equal(narrow, value)
            narrow = Require(f"{op.name} takes 32-bit integers, and one became")(narrow, fits)
        inputs.append(narrow)
    return Typed(op(*inputs, **values_in(scalars)), np.dtype(DTYPES[op.dtype].numpy))


def _with_data_as_inputs(function: Any, args: list[Any]) -> list[Any]:
    places = _DATA_ARGUMENTS.get(function, slice(0))
    data = [x for x in args[places] if x is not None]
    if not any(isinstance(x, Number) for x in data):
        return args
    # Python's numbers are weak, so a zero of the same type has the same say.
    samples = [x.__class__(0) if isinstance(x, Number) else getattr(x, "dtype", x) for x in data]
    dtype = np.result_type(*samples)
    args[places] = [_as_input(x, dtype) if isinstance(x, Number) else x for x in args[places]]
    return args


def _of_histogram(result: Any, arguments: Mapping[str, Any]) -> tuple[Typed, Typed]:
    """The counts follow the weights, and the edges follow the bins or the values."""
    counts, edges = result
    weights, bins = arguments.get("weights"), arguments.get("bins", 0)
    source = bins if np.ndim(bins) else arguments["a"]
    edge_type = dtypes.of_function(np.histogram, {"a": source}, edges.dtype)
    typed_edges = Typed(dtypes.held_to(edges, edge_type), edge_type)
    if weights is None:
        return Typed(counts.astype(np.intp), np.dtype(np.intp)), typed_edges

    def in_floats(floats: Sequence[Any]) -> Tensor:
        return table.call(np.histogram, (), values_in(arguments) | {"weights": floats[0]})[0]

    dtype = dtypes.of_function(np.histogram, {"a": weights}, counts.dtype)
    return _held(np.histogram, counts, dtype, [converted(weights, dtype)], in_floats), typed_edges


def updated(old: Typed, key: Any, new: Typed, combine: str) -> Tensor:
    """The value of `old` after `old[key] = new`, or after `np.add.at` and its like."""
    like = handle_in((old, key, new))

    def compute(values: Sequence[Any]) -> Tensor:
        return indexing.updated(table.tensor(values[0], like), key, values[1], combine)

    result = compute([old.value, new.value])
    if combine == "set":
        return result
    return _held(getattr(np, combine), result, old.dtype, [old, new], compute).value


def _held(
    function: Any,
    result: Tensor,
    dtype: DType,
    args: Sequence[Any],
    in_floats: Callable[[Sequence[Any]], Tensor],
) -> Typed:
    """`result` as `dtype`. `in_floats` computes it again from `args`, where that is needed."""
    estimate = None
    is_count = function in (np.sum, np.cumsum) and args[0].dtype == bool
    if dtypes.may_not_fit(function, result, dtype) and not is_count:
        floats = [converted(x, np.dtype(float)) if isinstance(x, Typed) else x for x in args]
        estimate = in_floats(values_in(floats))
    return Typed(dtypes.held_to(result, dtype, estimate), dtype)
