"""Pools, and the ops that stand in for other number types."""

from collections.abc import Callable, Iterator
from typing import Any

from trueno.check.case import Case
from trueno.check.random_batch import RandomBatch
from trueno.graph.ops.pooling import ArgmaxPool
from trueno.graph.ops.words import Bitcast, RoundFloat

_BUILDS: dict[str, Callable[[RandomBatch], Any]] = {
    "max_pool": lambda b: b.max_pool(b.normal(2, 3, 17, 9), 3, stride=2, padding=1),
    "avg_pool": lambda b: b.avg_pool(b.normal(2, 3, 65), 5, padding=2, count_padding=False),
    "argmax_pool": lambda b: ArgmaxPool((3,), (2,))(b.normal(3, 65)),
    "bitcast": lambda b: Bitcast()(b.normal(257)) & 0xFF,
    "round_float": lambda b: RoundFloat(3)(b.normal(257)),
}


def cases() -> Iterator[Case]:
    return (Case("other ops", name, build) for name, build in _BUILDS.items())
