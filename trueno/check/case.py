"""One thing that `trueno check` runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trueno.batch import BufferId
from trueno.check.random_batch import RandomBatch

Build = Callable[[RandomBatch], BufferId | Sequence[BufferId]]

# Vulkan allows sin and cos an error of 2^-11, and an f16 cache rounds by as much.
EXACT, ROTATED = 2e-4, 4e-3


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    build: Build
    tolerance: float = EXACT
    #: Changes to the device's tiles, for a kernel that it would not choose at this size.
    tiles: Mapping[str, int] = field(default_factory=dict)
    #: The element types that it needs besides the basic ones. Other devices skip it.
    types: frozenset[str] = frozenset()
