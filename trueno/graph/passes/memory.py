"""Memory planned by liveness, in whole buffers.

WebGPU cannot bind one buffer for reading and for writing in the same dispatch, even at disjoint
ranges, so temporaries cannot be slices of one arena.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def share_memory(
    steps: Sequence[Iterable[Value]], size: Callable[[Value], int], kept: Iterable[Value]
) -> list[list[Value]]:
    """Group the values that `steps` touch, so that no two in a group are alive together.

    A value lives from the first step that touches it to the last. One in `kept` has a group to
    itself, so that it stays readable.
    """
    groups = {value: [value] for value in kept}
    steps = [[value for value in dict.fromkeys(step) if value not in groups] for step in steps]
    last_use = {value: number for number, step in enumerate(steps) for value in step}
    result = list(groups.values())
    free: list[tuple[int, list[Value]]] = []
    busy: dict[Value, tuple[int, list[Value]]] = {}
    for number, step in enumerate(steps):
        for value in step:
            if value in busy:
                continue
            capacity, group = 0, list[Value]()
            if free:
                # The tightest fit, or else the buffer that has to grow least.
                need = size(value)
                best = min(
                    range(len(free)), key=lambda i: (free[i][0] < need, abs(free[i][0] - need))
                )
                capacity, group = free.pop(best)
            else:
                result.append(group)
            group.append(value)
            busy[value] = max(capacity, size(value)), group
        free += [busy.pop(value) for value in step if last_use[value] == number]
    return result
