"""Drawing tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.batch import BufferId
from trueno.check.case import Case
from trueno.check.random_batch import RandomBatch
from trueno.core.numbers import ceil_div
from trueno.graph.ops.sampling import EDIT, SETTINGS, Sample

ROWS = 8


def operands(columns: int, seed: int = 0) -> list[NDArray[Any]]:
    """All but the logits, for `ROWS` rows that use every setting between them."""
    rng = np.random.default_rng(seed)
    edits = np.zeros(ceil_div(columns, 3), EDIT)
    edits["token"] = rng.permutation(columns)[: len(edits)]
    edits["count"], edits["bias"] = rng.integers(-1, 3, len(edits)), rng.normal(size=len(edits))
    settings = np.zeros(ROWS, SETTINGS)
    for name, values in {
        "used": [1, 1, 1, 1, 1, 1, 1, 0],
        "forced": [-1, -1, -1, -1, -1, -1, columns - 1, -1],
        "mask": [-1, 0, -1, -1, -1, 1, -1, -1],
        "temperature": [0, 0, 1, 0.7, 2, 1.5, 0, 0],
        "top_k": [0, 0, 0, 40, 0, 300, 0, 0],
        "top_p": [1, 1, 1, 1, 0.3, 0.5, 1, 1],
        "min_p": [0, 0, 0, 0, 0, 0.2, 0, 0],
        "logprobs": [-1, 20, 0, -1, 3, -1, 0, -1],
        "end_edit": [0, len(edits)] * 4,
        "end_fed": [0, 3] * 4,
        "repetition": 1.2,
        "presence": 0.3,
        "frequency": 0.1,
        "position": range(ROWS),
        "key_low": seed,
        "key_high": 2**31 + 5,
    }.items():
        settings[name] = values
    masks = rng.integers(-(2**31), 2**31, (2, ceil_div(columns, 32)), np.int32) | 1
    words = [rows.view(np.int32).reshape(len(rows), -1) for rows in (settings, edits)]
    return [*words, masks, rng.integers(columns, size=3, dtype=np.int32)]


def cases() -> Iterator[Case]:
    def sample(result: int, b: RandomBatch) -> BufferId:
        results: list[BufferId] = Sample()(b.normal(ROWS, 5003), *map(b.integers, operands(5003)))
        return results[result]

    yield Case("other ops", "sample, tokens", partial(sample, 0))
    yield Case("other ops", "sample, logprobs", partial(sample, 2))
