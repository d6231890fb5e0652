"""The settings of a sliding window, as convolutions and pools take them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from trueno.core.numbers import whole_number
from trueno.graph.rules import require

#: One number, or one for each axis.
Setting: TypeAlias = int | Sequence[int]
#: An axis may also have a pair, for before and after.
Paddings: TypeAlias = int | Sequence[int | Sequence[int]]


def _entries(name: str, setting: Any, count: int) -> tuple[Any, ...]:
    entries = tuple(setting) if np.iterable(setting) else (setting,) * count
    require(len(entries) == count, f"{name} is {setting!r}, but needs 1 number or {count}")
    return entries


def for_each_axis(name: str, setting: Setting, axes: int) -> tuple[int, ...]:
    return tuple(whole_number(name, x) for x in _entries(name, setting, axes))


def paddings(name: str, padding: Paddings, axes: int) -> tuple[tuple[int, int], ...]:
    pairs = (for_each_axis(name, pair, 2) for pair in _entries(name, padding, axes))
    return tuple((before, after) for before, after in pairs)
