"""Walks a model for one run's shapes, computing on the host what is known, and queuing the rest."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from trueno.core.dtypes import BASIC_TYPES
from trueno.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
    OutOfRangeError,
    TruenoError,
)
from trueno.core.symbols import has_sizes
from trueno.graph.op import Array, Tensor
from trueno.onnx.budget import Budget
from trueno.onnx.elements import (
    Deferred,
    Element,
    Typed,
    fitted,
    held_as,
    is_handle,
    is_integer,
    may_not_fit,
    shape_of,
    wide_types_for,
    widened,
)
from trueno.onnx.model import Body, Node
from trueno.onnx.network import TensorInfo
from trueno.onnx.ops.table import Call, Operator, Subgraph
from trueno.onnx.patterns import recognized
from trueno.onnx.trace import Trace

# What NumPy and Python raise for shapes and attributes that make no sense.
_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


def trace_model(
    body: Body, inputs: Sequence[TensorInfo], stored_values: int, trace: Trace
) -> list[Tensor]:
    trace.budget = Budget(stored_values)
    leaves = [Typed(trace.input(x.name, widened(x.dtype)), x.dtype) for x in inputs]
    with np.errstate(all="ignore"):
        outputs = _run_body(trace, body, {}, leaves)
        try:
            return [x.data for x in outputs]
        except ValueError as error:  # From a constant that no node has needed so far.
            raise InvalidValueError(f"an output cannot be computed: {error}") from error


def _run_body(
    trace: Trace, body: Body, outer: Mapping[str, Any], inputs: Sequence[Typed | None]
) -> list[Any]:
    scope = {name: outer[name] for name in body.captured} | body.constants
    # A function's last inputs may be left out.
    scope |= dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
    for node, finished in body.steps:
        given = [scope[name] if name else None for name in node.inputs]
        try:
            scope.update(zip(node.outputs, _run_node(trace, node, scope, given), strict=False))
        except _NONSENSE as error:
            raise _named(error, node, given) from error
        for name in finished:
            scope.pop(name, None)
    return [scope.get(name) for name in body.outputs]


def _named(error: Exception, node: Node, given: Sequence[Typed | None]) -> Exception:
    kinds = {IndexError: OutOfRangeError, MemoryError: OutOfMemoryError}
    kind = next((own for base, own in kinds.items() if isinstance(error, base)), InvalidValueError)
    shapes = ", ".join(f"{x.element}{list(shape_of(x))}" for x in given if x)
    return (type(error) if isinstance(error, TruenoError) else kind)(
        f"{node} on ({shapes}): {error}"
    )


def _run_node(
    trace: Trace, node: Node, scope: Mapping[str, Any], given: Sequence[Typed | None]
) -> Sequence[Typed | None]:
    trace.budget.spend(1)
    if not isinstance(node.meaning, Operator):
        return _run_body(trace, node.meaning(given), {}, given)
    is_constant = not node.bodies and all(x.is_constant for x in given if x)
    results = node.folded.get(tuple(given)) if is_constant else None
    if results is None:
        results = _call_in_its_types(trace, node, node.meaning, scope, given)
        inputs = _host_arrays(given)
        for array in _host_arrays(results):
            trace.budget.spend_on_result(array, inputs)
        if is_constant and all(isinstance(x, Deferred) or _host_arrays([x]) for x in results):
            node.folded[tuple(given)] = results
            for result in results:
                result.is_constant = True
    for array in _host_arrays([x for x in (*given, *results) if x and x.is_constant]):
        trace.weights.keep(array)
    return [trace.watch(result) for result in results]


def _host_arrays(values: Sequence[Typed | None]) -> list[Array]:
    """Those that exist already."""
    made = (x for x in values if x and (not isinstance(x, Deferred) or x.is_made))
    return [x.data for x in made if isinstance(x.data, np.ndarray)]


def _call_in_its_types(
    trace: Trace,
    node: Node,
    operator: Operator,
    scope: Mapping[str, Any],
    given: Sequence[Typed | None],
) -> list[Typed]:
    """In 64 bits where the node declares them, and where the device and the op both have them."""
    inputs = (x.element for x in given if x)
    wanted = wide_types_for([*inputs, *node.elements, *node.attributes.values()])
    outer, trace.types = trace.types, BASIC_TYPES | (wanted & trace.available)
    try:
        results = _call(trace, node, operator, scope, given)
    except InvalidTypeError:
        if "f64" not in trace.types or node.bodies:
            raise
        # Convolutions and a few other ops have kernels for f32 alone.
        trace.types -= {"f64"}
        results = _call(trace, node, operator, scope, [_in_float32(x) for x in given])
    if "f64" in wanted - trace.types and any(
        not x.is_constant and is_handle(x.data) for x in results
    ):
        trace.narrowed.append(str(node))
    trace.types = outer
    return results


def _in_float32(x: Typed | None) -> Typed | None:
    if x is None or x.element != np.float64 or isinstance(x.data, tuple):
        return x
    return Typed(x.data.astype("f32" if is_handle(x.data) else np.float32), x.element)


def _call(
    trace: Trace,
    node: Node,
    operator: Operator,
    scope: Mapping[str, Any],
    given: Sequence[Typed | None],
) -> list[Typed]:
    call = Call(trace, node.version, [x.element if x else None for x in given], len(node.outputs))
    arguments = _arguments(call, operator, given)
    bodies = {
        name: Subgraph(partial(_run_body, trace, x, scope), x.elements)
        for name, x in node.bodies.items()
    }
    function = partial(operator.function, *[call] * operator.takes_call, **node.attributes | bodies)
    made = function(*arguments)
    made = made if isinstance(made, list) else [made]
    if len(made) < len(node.outputs) and any(node.outputs[len(made) :]):
        raise InvalidValueError(f"it has {len(made)} results, not {len(node.outputs)}")
    results = [_typed(x, source, call) for x, source in zip(made, node.elements, strict=False)]
    if operator.grows and is_integer(element := results[0].element):
        estimate = None
        if may_not_fit(results[0].data, element):
            # The same again in floats shows where the integers have wrapped.
            floats = [
                x.astype(np.float32) if n in operator.grows and hasattr(x, "astype") else x
                for n, x in enumerate(arguments)
            ]
            estimate = function(*floats)
        results[0].data = held_as(fitted(results[0].data, element, estimate), element)
    return results


def _arguments(call: Call, operator: Operator, given: Sequence[Typed | None]) -> list[Any]:
    """Each input in the form that the op's function takes."""
    present = {n: x for n, x in enumerate(given) if x}
    converters = {n: convert for n in present if (convert := operator.input(n).convert)}
    # All at once, since each reading may be a cut.
    values = call.trace.known(*(present[n].data for n in converters))
    numbers = {n: converters[n](value) for n, value in zip(converters, values, strict=True)}
    tensors = {n: x for n, x in present.items() if n not in numbers}

    # NumPy can hold symbols as values, but not as a shape, and a kernel gets them as an input.
    takes_symbols = any(map(has_sizes, numbers.values()))
    has_handles = any(not x.is_constant and is_handle(x.data) for x in tensors.values())
    for n, x in tensors.items():
        are_symbols = not x.is_constant and has_sizes(x.data)
        if has_handles if are_symbols else takes_symbols and n == 0:
            tensors[n] = Typed(held_as(call.handle(x.data), x.element), x.element)

    arguments = numbers | {
        n: x if operator.input(n).is_typed else x.data for n, x in tensors.items()
    }
    return [arguments.get(n) for n in range(max(present, default=-1) + 1)]


def _typed(made: Any, source: Element | int | None, call: Call) -> Typed:
    if isinstance(made, Deferred):
        return made
    if isinstance(made, Typed):
        made, element = made.data, made.element
    else:
        element = call.elements[source] if isinstance(source, int) else source
    if element is None:
        raise InvalidValueError("the type of its result is not given")
    if isinstance(made, tuple):
        return Typed(made, element)
    made = held_as(made, element)
    # The fused ops that patterns stand for have no f64.
    return Typed(recognized(made) if is_handle(made) and made.dtype != "f64" else made, element)
