"""RNN, GRU and LSTM. One product covers the inputs of all steps, and the steps are unrolled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops import activations as records
from trueno.graph.rules import require
from trueno.onnx.ops.control import check_steps
from trueno.onnx.ops.indexing import reversed_within
from trueno.onnx.ops.products import product
from trueno.onnx.ops.table import apply, op

Function: TypeAlias = Callable[[Tensor], Tensor]
#: From a step's share of the inputs' product, gate by gate, and the state, to the next state.
Cell: TypeAlias = Callable[..., list[Tensor]]

#: Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (partial(apply, records.sigmoid), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: apply(records.LeakyRelu(alpha), x), (0.01,)),
    "elu": (lambda alpha, x: apply(records.Elu(alpha), x), (1.0,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
_SETTINGS = ("activations", "activation_alpha", "activation_beta", "clip", "direction", "layout")


def _functions(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Function]:
    given, functions = (iter(alphas), iter(betas)), list[Function]()
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"trueno lacks the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, *map(next, given, defaults)))
    return functions


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return np.split(x, count, -1)


def _layer(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    lengths: Tensor,
    initial: Sequence[Tensor],
    cell_for: Callable[..., Cell],
    usual: Sequence[str],
    gates: int,
    *,
    direction: str,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    """`cell_for` takes the direction's number, a function that clips, and the activations."""
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(
        direction, []
    )
    require(len(ways) == len(w), f"direction is {direction!r}, but W has {len(w)} of them")
    functions = _functions(activations or [*usual] * len(ways), activation_alpha, activation_beta)
    x, *initial = (
        part.swapaxes(0, 1) if layout and part is not None else part for part in (x, *initial)
    )
    check_steps(len(x))
    zeros = np.zeros((len(ways), x.shape[1], w.shape[1] // gates), np.float32)

    def limit(value: Tensor) -> Tensor:
        return value if clip is None else np.clip(value, -clip, clip)

    def turned(steps: Tensor) -> Tensor:
        return steps[::-1] if lengths is None else reversed_within(steps, lengths, 0, 1)

    results = []
    for way, backward in enumerate(ways):
        cell = cell_for(way, limit, *functions[way * len(usual) :][: len(usual)])
        terms = product(x, w[way].T) + (0 if bias is None else bias[way])
        parts = _gates(turned(terms) if backward else terms, gates)
        state, outputs = [(zeros if part is None else part)[way] for part in initial], []
        for step in range(len(x)):
            new = cell([part[step] for part in parts], *state)
            if lengths is not None:
                new = [
                    np.where(step < lengths[:, None], *pair)
                    for pair in zip(new, state, strict=True)
                ]
            state = new
            outputs.append(state[0])
        y = np.stack(outputs) if outputs else np.zeros((0, *zeros.shape[1:]), np.float32)
        if lengths is not None:
            y = np.where(np.arange(len(x))[:, None, None] < lengths[:, None], y, 0)
        results.append([turned(y) if backward else y, *state])
    y, *last = zip(*results, strict=True)
    return [
        np.stack(y, 1).transpose((2, 0, 1, 3) if layout else (0, 1, 2, 3)),
        *(np.stack(part, layout) for part in last),
    ]


def _summed(bias: Tensor) -> Tensor:
    """ONNX keeps one bias for the inputs and another for the state."""
    return None if bias is None else np.add(*_gates(bias, 2))


@op("RNN", settings=_SETTINGS)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    **settings: Any,
) -> list[Tensor]:
    def cell_for(way: int, limit: Function, f: Function) -> Cell:
        return lambda terms, h: [f(limit(terms[0] + product(h, r[way].T)))]

    return _layer(x, w, _summed(bias), lengths, [h], cell_for, ["tanh"], 1, **settings)


@op("GRU", settings=_SETTINGS)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    linear_before_reset: int,
    **settings: Any,
) -> list[Tensor]:
    own, recurrent = _gates(
        np.zeros((len(w), 2 * w.shape[1]), np.float32) if bias is None else bias, 2
    )
    size = r.shape[-1]

    def cell_for(way: int, limit: Function, f: Function, g: Function) -> Cell:
        def recurrence(h: Tensor, rows: slice) -> Tensor:
            return product(h, r[way, rows].T) + recurrent[way, rows]

        def cell(terms: Sequence[Tensor], h: Tensor) -> list[Tensor]:
            count = 3 if linear_before_reset else 2
            seen = _gates(recurrence(h, slice(count * size)), count)
            update, reset = (f(limit(terms[n] + seen[n])) for n in range(2))
            old = (
                reset * seen[2]
                if linear_before_reset
                else recurrence(reset * h, slice(2 * size, None))
            )
            return [(1 - update) * g(limit(terms[2] + old)) + update * h]

        return cell

    return _layer(x, w, own, lengths, [h], cell_for, ["sigmoid", "tanh"], 3, **settings)


@op("LSTM", settings=_SETTINGS)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Tensor = None,
    *,
    input_forget: int,
    **settings: Any,
) -> list[Tensor]:
    def cell_for(way: int, limit: Function, f: Function, g: Function, squash: Function) -> Cell:
        def cell(terms: Sequence[Tensor], h: Tensor, c: Tensor) -> list[Tensor]:
            sums = list(map(np.add, terms, _gates(product(h, r[way].T), 4)))

            def gate(n: int, c: Tensor) -> Tensor:
                peek = peepholes is not None
                return f(limit(sums[n] + _gates(peepholes[way], 3)[n] * c if peek else sums[n]))

            enter = gate(0, c)
            c = (1 - enter if input_forget else gate(2, c)) * c + enter * g(limit(sums[3]))
            return [gate(1, c) * squash(c), c]

        return cell

    return _layer(
        x, w, _summed(bias), lengths, [h, c], cell_for, ["sigmoid", "tanh", "tanh"], 4, **settings
    )
