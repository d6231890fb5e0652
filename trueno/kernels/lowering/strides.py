"""Strided addressing, for broadcasting and for changes of layout. `strided` is its shader."""

import math
from collections.abc import Mapping, Sequence

from trueno.quant.host import Shape


def contiguous(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(shape: Shape, target: Shape) -> list[int]:
    strides = [
        0 if size == 1 else step for size, step in zip(shape, contiguous(shape), strict=True)
    ]
    return [0] * (len(target) - len(shape)) + strides


class Strided:
    """Named tensors that are walked together over `shape`, with as few axes as possible."""

    def __init__(self, shape: Shape, strides: Mapping[str, Sequence[int]]) -> None:
        self.sizes: list[int] = []
        self.strides: dict[str, list[int]] = {name: [] for name in strides}
        for axis, size in enumerate(shape):
            if size == 1:
                continue
            if self.sizes and all(
                self.strides[n][-1] == s[axis] * size for n, s in strides.items()
            ):
                self.sizes[-1] *= size
                for name, steps in strides.items():
                    self.strides[name][-1] = steps[axis]
            else:
                self._append(size, {name: steps[axis] for name, steps in strides.items()})
        if not self.sizes:
            self._append(1, dict.fromkeys(strides, 0))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def params(self) -> dict[str, int]:
        return {f"size{axis}": size for axis, size in enumerate(self.sizes)} | {
            f"{name}_stride{axis}": step
            for name, steps in self.strides.items()
            for axis, step in enumerate(steps)
        }

    def _append(self, size: int, steps: Mapping[str, int]) -> None:
        self.sizes.append(size)
        for name, step in steps.items():
            self.strides[name].append(step)
