"""Maps, views, reductions and rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from trueno.batch import BufferId
from trueno.check.case import Case
from trueno.check.plain_read import PATTERNS
from trueno.check.random_batch import RandomBatch
from trueno.graph.methods.base import queue
from trueno.graph.op import RECORDS, Map
from trueno.graph.ops.scans import ChunkScan, Cumsum
from trueno.graph.released import OpParams, TensorOp, operation_from

_SCALARS = OpParams(negative_slope=0.1, alpha=1.5, low=-0.5, high=1.0, factor=2.5)
_DOMAINS = {
    **dict.fromkeys(("sqrt", "log", "log2", "log1p", "pow"), (0.1, 4.0)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "tan"), (-0.9, 0.9)),
    "arccosh": (1.1, 9.0),
}


def cases() -> Iterator[Case]:
    def chain(b: RandomBatch) -> BufferId:
        return b.mul(b.tanh(b.add(b.scale(b.normal(3, 257), 0.5), b.normal(257))), b.normal(3, 1))

    yield from _elementwise()
    yield from _other_ops()
    yield from _wide()
    yield Case("fused", "elementwise chain", chain)


def _elementwise() -> Iterator[Case]:
    def build(op: TensorOp, b: RandomBatch) -> BufferId:
        operation = operation_from(op, _SCALARS)
        if "f32" not in getattr(operation, "takes", ()):
            inputs = [b.integers(b.rng.integers(-9, 40, shape)) for shape in ((3, 257), 257)]
        elif getattr(operation, "gives", None) == "bool":
            values = [-np.inf, -1, 0, 1, np.inf, np.nan]
            inputs = [b.upload(b.rng.choice(values, shape)) for shape in ((3, 257), 257)]
        elif op.value in _DOMAINS:
            inputs = [b.upload(b.rng.uniform(*_DOMAINS[op.value], n)) for n in ((3, 257), 257)]
        else:
            inputs = [b.normal(3, 257), b.positive(257)]
        return queue(b, operation, *inputs[: operation.arity[0]])

    for name, record in RECORDS.items():
        if issubclass(record, Map) and record.__module__.startswith("trueno."):
            yield Case("elementwise", name, partial(build, TensorOp(name)))


def _wide() -> Iterator[Case]:
    def doubles(b: RandomBatch, *shape: int) -> Any:
        return b.upload(b.rng.standard_normal(shape), "f64")

    def integers(b: RandomBatch) -> list[Any]:
        x: Any = b.upload(b.rng.integers(-(2**62), 2**62, (3, 257)), "i64")
        return [x * x // (x >> 40), x.sum(1), np.sort(x)]

    def functions(b: RandomBatch) -> list[Any]:
        x = doubles(b, 3, 257)
        return [np.exp(x) + np.sin(x) * np.log(abs(x)), x.sum(1), x.argmax(1), np.sort(x)]

    def product(b: RandomBatch) -> Any:
        return doubles(b, 2, 67, 19) @ doubles(b, 2, 19, 65)

    yield Case("64 bits", "i64", integers, types=frozenset({"i64"}))
    yield Case("64 bits", "f64", functions, 1e-12, types=frozenset({"f64"}))
    yield Case("64 bits", "f64 product", product, 1e-12, types=frozenset({"f64"}))


def _other_ops() -> Iterator[Case]:
    def reduced(name: str, b: RandomBatch) -> list[BufferId]:
        return [getattr(b, name)(b.normal(5, 4099), axis) for axis in (None, 0, 1)]

    groups: dict[str, dict[str, Callable[[RandomBatch], Any]]] = {
        "reductions": {
            "dot": lambda b: b.dot(b.positive(10_001), b.positive(10_001)),
            **{name: partial(reduced, name) for name in ("sum", "mean", "max", "min", "argmax")},
            "argmin": lambda b: b.normal(5, 4099).argmin(1),
            "prod": lambda b: b.positive(5, 17).prod(1),
        },
        "rows": {
            "softmax": lambda b: b.softmax(b.normal(3, 257)),
            "log_softmax": lambda b: b.log_softmax(b.normal(3, 257)),
            "rms_norm": lambda b: b.rms_norm(b.normal(3, 257), b.normal(257)),
            "layer_norm": lambda b: b.layer_norm(b.positive(3, 257), b.normal(257), b.normal(257)),
        },
        "layout": {
            "reshape": lambda b: b.copy(b.reshape(b.normal(6, 35), (10, 21))),
            "transpose": lambda b: b.transpose(b.normal(3, 5, 65), (2, 0, 1)),
            "slice": lambda b: b.slice(b.normal(3, 65), 2, 60, 3, axis=1),
            "concat": lambda b: b.concat([b.normal(3, 5), b.normal(3, 63)], axis=1),
            "copy": lambda b: b.copy(b.normal(257)),
        },
        "other ops": {
            "where": lambda b: np.where(b.normal(3, 257) > 0, b.normal(257), b.normal(3, 1)),
            "gather": lambda b: b.normal(5, 7, 9)[b.integers([4, -1]), b.integers([0, 6])],
            "top_k": lambda b: list(b.topk(b.normal(3, 4099), 70)),
            "searchsorted": lambda b: np.searchsorted(np.arange(-9, 9) / 4, b.normal(257)),
            "set_slice": lambda b: b.normal(5, 65).scatter(np.s_[1:4, ::3], b.normal(22)),
            "convolve": lambda b: np.convolve(b.positive(257), b.positive(5)),
            "bincount": lambda b: np.bincount(b.integers(b.rng.integers(9, size=99)), minlength=9),
            "pad": lambda b: np.pad(b.normal(3, 65), 2, "reflect"),
            "triangle": lambda b: np.tril(np.broadcast_to(b.normal(65), (3, 65))),
            "cumsum": lambda b: ChunkScan(Cumsum(1))(b.positive(3, 40), b.positive(3, 2)),
            "custom": lambda b: b.apply(
                PATTERNS[0].op(b.device), b.integers(b.rng.integers(1000, size=2**15))
            ),
        },
    }
    for group, builds in groups.items():
        yield from (Case(group, name, build) for name, build in builds.items())
