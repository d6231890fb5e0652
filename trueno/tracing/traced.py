"""`Traced`: what a function gets for an array while it is traced, and NumPy's calls on it.

It acts as an ndarray does, or as one of NumPy's scalars. `contents.py` has its memory, and
`typed.py` its arithmetic. What it does not model, it refuses.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from trueno.core.dtypes import DTYPES
from trueno.core.errors import InvalidTypeError, UnsupportedError
from trueno.graph.numpy import table
from trueno.graph.numpy.methods import ArrayMethods
from trueno.graph.ops.scatter import COMBINERS
from trueno.graph.value import Value
from trueno.quant.formats import is_packed
from trueno.runtime.buffer import Buffer
from trueno.tracing import trees, typed, views
from trueno.tracing.assignments import ASSIGNMENTS
from trueno.tracing.contents import (
    Alias,
    Contents,
    Own,
    check_writeable,
    elementwise_result,
    is_in_c_order,
)
from trueno.tracing.selection import Selection, selected
from trueno.tracing.typed import Typed, handle_in, is_known, values_in

#: These widen small integers, as their functions do.
_TOTALS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "reduce"): np.prod,
    (np.multiply, "accumulate"): np.cumprod,
}
_LIKE = {np.copy, np.zeros_like, np.ones_like, np.empty_like, np.full_like}
#: With no axes, the results of these are still arrays. Those of the others are scalars.
_GIVE_ARRAYS = {np.where, np.select, np.tensordot, *_LIKE}
#: How these lay out their results is known. For the others it is only if all is in C order.
_ELEMENTWISE = {np.where, np.clip, *_LIKE}
_GIVE_C_ORDER = {np.dot, np.tensordot, np.inner, np.outer, np.take, np.repeat}


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: "Traced", other: Any) -> Any:
        return ufunc(self, other) if self.is_scalar else ufunc(self, other, out=self)

    return apply


class Traced(ArrayMethods, Typed):
    contents: Contents
    #: Whether it is one of NumPy's scalars, which never change.
    is_scalar: bool

    def __init__(self, contents: Contents, dtype: Any, is_scalar: bool = False) -> None:
        vars(self).update(contents=contents, dtype=np.dtype(dtype), is_scalar=is_scalar)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def value(self) -> Any:
        return self.contents.value

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.value.size)

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __getitem__(self, key: Any) -> Any:
        if (mask := _mask_in(key)) is not None:
            return selected(self, mask, key)
        entries, key = _entries(key), _key(key)
        if all(map(_is_basic, entries)) and not self.is_scalar:
            view = views.indexed(self.contents, key)
            if view is not None:
                return Traced(view, self.dtype)
        result = views.picked(self.value, key)
        if not isinstance(result, np.ndarray | Value):
            return result
        # NumPy lays the axes of the indices first in memory, wherever they stand in the shape.
        is_ordered = is_in_c_order(self.contents) and not any(map(_is_slice, entries[:1]))
        return _new(Typed(result, self.dtype), is_ordered)

    def __setitem__(self, key: Any, new: Any) -> None:
        if (mask := _mask_in(key)) is not None:
            whole = selected(self, mask, key).replaced(new)
            self._update(..., whole, "set")
            return
        key = _key(key)
        self._update(key, new, "set")
        if is_known(key):
            self.contents.layout[key] = 1

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Selection) for x in inputs):
            return NotImplemented
        inputs = _with_buffers_traced(inputs)
        if method != "at":  # Its second input is a key.
            inputs = tuple(map(as_array, inputs))
        if method == "__call__":
            inputs = tuple(typed.with_numbers_as_inputs(ufunc, inputs))
        if is_known((inputs, options)):
            return on_the_host(getattr(ufunc, method), inputs, options)
        if method == "reduceat" or (method == "at" and ufunc.__name__ not in COMBINERS):
            _refuse(f"np.{ufunc.__name__}.{method} has no op, so it cannot run on a device")
        if method == "at":
            return _as_target(inputs[0])._update(_key(inputs[1]), inputs[2], ufunc.__name__)
        out, where = options.pop("out", None), options.pop("where", None)
        if where is not None and (out is None or method != "__call__"):
            _refuse(f"np.{ufunc.__name__}: on a device, where= needs out=")
        results = _call_ufunc(ufunc, method, inputs, options)
        if out is not None:
            for target, result in zip(out, results, strict=True):
                _store(ufunc, _as_target(target), result, where)
            results = out
        return tuple(results) if len(results) > 1 else results[0]

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        return call_function(function, args, dict(options))

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        if np.dtype(dtype) == self.dtype and not copy:
            return self
        if is_known(self):
            return of_array(self.value.astype(dtype))
        result = typed.converted(self, np.dtype(dtype))
        return _elementwise(result, [self], self.is_scalar)

    def copy(self, order: str = "C") -> "Traced":
        if is_known(self):
            return of_array(self.value.copy(order))
        if order == "K":
            return _elementwise(self, [self], self.is_scalar)
        like = np.empty_like(self.contents.layout, order=order)  # type: ignore[call-overload]
        return Traced(Own(self.value, like), self.dtype, self.is_scalar)

    def replace_where(self, mask: Any, new: Any) -> None:
        """Which places it assigns may not be known before the run, so it marks none of them."""
        self._update(..., np.where(mask, new, self), "set")

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: object = None) -> None:
        self[...] = np.sort(self, axis)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        problem = "a conversion such as np.float32(x), or another library, needs a real array"
        return np.array(self._known(problem), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._known("the function branches on a value; choose with np.where"))

    def __int__(self) -> int:
        return int(self._known("int() needs a value"))

    def __index__(self) -> int:
        return operator.index(self._known("a size, a slice or a list's index needs a value"))

    def __float__(self) -> float:
        return float(self._known("float() and the math module need a value"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return np.rint(self).astype(int) if ndigits is None else np.round(self, ndigits)

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __copy__(self) -> "Traced":
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> "Traced":
        return self.copy("K")

    def __getattr__(self, name: str) -> Any:
        """The rest of an ndarray's attributes, as long as there is one."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        found = getattr(self._known(f".{name} has no op, and needs a value"), name)
        if not callable(found):
            return _wrapped(found, [self])
        method = getattr(np.ndarray, name)
        return lambda *args, **options: on_the_host(method, (self, *args), options)

    def __setattr__(self, name: str, value: object) -> None:
        _refuse(f"tracing does not follow an assignment to .{name}; make a new array instead")

    def __eq__(self, other: object) -> Any:
        return other is not None and np.equal(self, other)  # type: ignore[call-overload]

    def __ne__(self, other: object) -> Any:
        return other is None or np.not_equal(self, other)  # type: ignore[call-overload]

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __ixor__ = _in_place(np.bitwise_xor)

    def __repr__(self) -> str:
        return repr(self.value) if is_known(self) else f"Traced({self.dtype}{list(self.shape)})"

    def _known(self, problem: str) -> Any:
        if not is_known(self):
            _refuse(f"{problem}, but {self!r} has none until the device runs")
        return self.value

    def _update(self, key: Any, new: Any, combine: str) -> None:
        if self.is_scalar:
            raise InvalidTypeError(f"a {self.dtype} scalar does not take assignments")
        check_writeable(self.contents)
        new = as_array(new)
        if is_known((self, key, new)) and not isinstance(new, float):
            self.value[key] = values_in(new)
            return
        new = typed.converted(new, self.dtype)
        if is_known((self, key, new)):
            self.value[key] = new.value
            return
        # `x[key] += y` changes the view, and then assigns it to itself.
        is_itself = not is_known(new) and new.value == table.tensor(self.value, new.value)[key]
        if combine != "set" or not is_itself:
            self.contents.assign(typed.updated(self, key, new, combine))


def _refuse(problem: str) -> NoReturn:
    raise UnsupportedError(problem)


def of_array(array: np.ndarray, outsider: str | None = None) -> Traced:
    return Traced(Own(array, outsider=outsider), array.dtype)


def _new(result: Typed, is_in_c_order: bool, may_be_scalar: bool = True) -> Traced:
    """An array with memory of its own."""
    contents = Own(result.value, has_known_strides=is_in_c_order or is_known(result))
    return Traced(contents, result.dtype, may_be_scalar and not result.value.shape)


def _elementwise(result: Typed, operands: Any, may_be_scalar: bool = True) -> Traced:
    contents = elementwise_result(result.value, _matrices_in(operands))
    return Traced(contents, result.dtype, may_be_scalar and not result.value.shape)


def _matrices_in(tree: Any) -> list[Contents]:
    """The arrays that have a say in the order of a result."""
    arrays = [x for x in trees.leaves(tree) if isinstance(x, np.ndarray) and x.ndim > 1]
    return [x.contents if isinstance(x, Traced) else Own(x) for x in arrays]


def _gives_c_order(function: Any, arguments: Any, result: Typed) -> bool:
    """False if it is not known."""
    if function in _GIVE_C_ORDER or (function is np.matmul and result.value.ndim == 2):
        return True
    return function is not np.einsum and all(map(is_in_c_order, _matrices_in(arguments)))


def _with_buffers_traced(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """A `Buffer` that is no argument, such as a global, is a constant that stays where it is."""
    like = handle_in(inputs)

    def traced(x: Any) -> Any:
        if not isinstance(x, Buffer):
            return x
        if like is None or is_packed(x.dtype):
            return x.read_sync()
        value = table.computable(table.tensor(x, like))
        return Traced(Own(value, outsider="a Buffer"), DTYPES[x.dtype].numpy)

    return tuple(map(traced, inputs))


def _as_target(array: object) -> Traced:
    if not isinstance(array, Traced):
        _refuse("it writes results into an array that it did not make or get as an argument")
    return array


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_slice(entry: Any) -> bool:
    return isinstance(entry, slice) or entry is Ellipsis or entry is None


def _is_basic(entry: Any) -> bool:
    """Whether NumPy can answer it with a view. For an array, even of no axes, it copies."""
    return _is_slice(entry) or (isinstance(entry, int | np.integer) and not isinstance(entry, bool))


def _key(key: Any) -> Any:
    def entry(x: Any) -> Any:
        if isinstance(x, slice):
            ends = (x.start, x.stop, x.step)
            return slice(*(None if end is None else operator.index(end) for end in ends))
        return values_in(x)

    return tuple(map(entry, key)) if isinstance(key, tuple) else entry(key)


def _mask_in(key: Any) -> Traced | None:
    """A mask that waits for the device. Any other stands for its indices."""
    masks = (x for x in _entries(key) if isinstance(x, Traced) and x.dtype == bool)
    return next((mask for mask in masks if not is_known(mask)), None)


def as_array(x: Any) -> Any:
    """Nested lists that hold traced values, stacked. Anything else as it is."""
    if not isinstance(x, list | tuple):
        return x
    if is_known(x):
        return values_in(x)
    return np.stack([as_array(item) if not is_known(item) else np.asarray(item) for item in x])


def on_the_host(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """NumPy's own result. Its arrays are `Traced`, since inputs may yet index or fill them."""
    if not is_known((args, options)):
        name = getattr(function, "__name__", function)
        _refuse(f"{name} has no op, so it cannot run on a device")
    result = function(*values_in(args), **values_in(options))
    if views.may_give_views(function, args, options):
        return _as_views(function, args, options, result)
    return _wrapped(result, [x for x in trees.leaves((args, options)) if isinstance(x, Traced)])


def _wrapped(result: Any, given: Sequence[Traced]) -> Any:
    """What NumPy has made of the `given` arrays, with a `Traced` for each array in it."""

    def wrap(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        for source in given:
            if x is source.value:
                return source
        for source in given:
            if np.may_share_memory(x, source.value):
                return Traced(Alias(x, source.contents), x.dtype)
        return of_array(x)

    return trees.mapped(wrap, result)


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if is_known((args, options)):
        return on_the_host(function, args, options)
    if any(isinstance(x, Selection) for x in args):
        return NotImplemented
    args = _with_buffers_traced(args)
    if function is np.astype:
        return args[0].astype(*args[1:], **options)
    if function in ASSIGNMENTS:
        return ASSIGNMENTS[function](_as_target(args[0]), *args[1:], **options)
    if function is np.result_type:
        return np.result_type(*(getattr(x, "dtype", x) for x in args))
    if (out := options.pop("out", None)) is not None:
        _as_target(out)[...] = call_function(function, args, options)
        return out
    if function is np.where and isinstance(args[0], bool):
        args = (np.bool_(args[0]), *args[1:])
    result = typed.of_function(function, args, options)
    if views.may_give_views(function, args, options):
        return _as_views(function, args, options, result)
    may_be_scalar = function not in _GIVE_ARRAYS

    def wrap(x: Any) -> Any:
        if not isinstance(x, Typed):
            return of_array(x) if isinstance(x, np.ndarray) else x
        if function in _ELEMENTWISE and "shape" not in options:
            return _elementwise(x, args, may_be_scalar)
        return _new(x, _gives_c_order(function, (args, options), x), may_be_scalar)

    return trees.mapped(wrap, result)


def _as_views(function: Any, args: Sequence[Any], options: Mapping[str, Any], result: Any) -> Any:
    """Each array in `result` as a view of the argument that it came from, if NumPy's would be."""
    values, named = values_in(args), values_in(options)

    def wrap(part: Any, number: int | None) -> Any:
        if not isinstance(part, Typed | np.ndarray):
            return part
        place = views.source_of(function, number)
        source, value = args[place], values_in(part)
        if isinstance(source, Traced) and not source.is_scalar:
            call = views.Call(function, values, named, place, number)
            if (contents := views.shared_by(call, source.contents, value)) is not None:
                return Traced(contents, source.dtype)
        if not isinstance(part, Typed):
            return of_array(value)
        return _new(part, function is not np.einsum, may_be_scalar=function is np.einsum)

    if isinstance(result, list | tuple):
        return type(result)(wrap(part, number) for number, part in enumerate(result))
    return wrap(result, None)


def _call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Sequence[Any]:
    if total := _TOTALS.get((ufunc, method)):
        return [total(*inputs, **{"axis": 0, **options})]
    given = inputs
    if (asked := options.pop("dtype", None)) is not None:
        inputs = [typed.converted(x, np.dtype(asked)) for x in inputs]
    if is_known(inputs):
        result = on_the_host(getattr(ufunc, method), inputs, options)
        return result if ufunc.nout > 1 else [result]
    results = typed.of_ufunc(ufunc, method, inputs, options)
    if method == "__call__" and not ufunc.signature:
        return [_elementwise(x, given) for x in results]
    return [_new(x, _gives_c_order(ufunc, given, x)) for x in results]


def _store(ufunc: np.ufunc, target: Traced, result: Any, where: Any) -> None:
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise InvalidTypeError(
            f"np.{ufunc.__name__}: cannot put {result.dtype} into an array of {target.dtype}"
        )
    if where is None:
        target[...] = result
    else:
        target.replace_where(where, result)
