"""Convolution over one to three axes."""

import itertools
from typing import Any

import numpy as np

from trueno.graph.op import Array, Op
from trueno.graph.rules import floats, require
from trueno.graph.value import Result, Spec


class Conv(Op):
    """x (images, channels, axes...) with w (filters, channels / groups, window...).

    As in every framework, the window is not flipped. If `transposed`, each pixel of x instead adds
    its window to the result, `stride` apart, and `padding` is cut from the result's ends. A
    negative padding does the opposite. Each attribute has an entry for each axis.
    """

    stride: tuple[int, ...] = (1,)
    #: Before and after.
    padding: tuple[tuple[int, int], ...] = ((0, 0),)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    transposed: bool = False
    arity = (2, 2)

    def rule(self, x: Spec, w: Spec) -> Result:
        floats(x, w)
        require(
            len(x.shape) == len(w.shape) == len(self.stride) + 2 and 3 <= len(x.shape) <= 5,
            f"x has shape {x.shape} and w {w.shape}, but both need two axes and one to three more",
        )
        require(
            min(*self.stride, *self.dilation, self.groups) >= 1,
            f"stride {self.stride}, dilation {self.dilation} and groups {self.groups} must be "
            "at least 1",
        )
        require(
            x.shape[1] == w.shape[1] * self.groups and w.shape[0] % self.groups == 0,
            f"x has {x.shape[1]} channels, but w {w.shape} in {self.groups} groups needs "
            f"{w.shape[1] * self.groups}, and as many filters in each",
        )
        sizes = []
        for size, window, stride, padding, dilation in zip(
            x.shape[2:], w.shape[2:], self.stride, self.padding, self.dilation, strict=True
        ):
            reach = (window - 1) * dilation + 1
            if self.transposed:
                sizes.append((size - 1) * stride + reach - sum(padding))
            else:
                sizes.append((size + sum(padding) - reach) // stride + 1)
            require(
                min(size, window, sizes[-1]) >= 1,
                f"x {x.shape} with padding {self.padding} leaves no room for the window of "
                f"w {w.shape} with dilation {self.dilation}",
            )
            # Kernels find the padding by letting a negative place wrap around.
            require(
                size * stride + reach + sum(map(abs, padding)) < 2**31,
                f"stride {self.stride}, dilation {self.dilation} or padding {self.padding} "
                "reaches past 2^31",
            )
        return Result((x.shape[0], w.shape[0], *sizes))

    def numpy(self, x: Array, w: Array) -> Any:
        shape = self.rule(Result(x.shape), Result(w.shape)).shape
        filters = w.shape[0] // self.groups
        out = np.zeros((len(x), self.groups, filters, *shape[2:]), np.result_type(x, w))
        x = x.reshape(len(x), self.groups, w.shape[1], *x.shape[2:])
        w = w.reshape(self.groups, filters, *w.shape[1:])
        for tap in itertools.product(*map(range, w.shape[3:])):
            reads, writes = zip(*map(self._pairs, range(len(tap)), tap, x.shape[3:], shape[2:]))  # noqa: B905
            part = x[(..., *reads)]
            pixels = part.shape[3:]
            place: tuple[Any, ...] = (..., *tap)
            product = w[place] @ part.reshape(*part.shape[:3], int(np.prod(pixels)))
            out[(..., *writes)] += product.reshape(*product.shape[:3], *pixels)
        return out.reshape(shape)

    def _pairs(self, axis: int, tap: int, inputs: int, outputs: int) -> tuple[slice, slice]:
        """The pixels of x, and of the result, that one place in the window joins."""
        near, far = (inputs, outputs) if self.transposed else (outputs, inputs)
        stride, offset = self.stride[axis], tap * self.dilation[axis] - self.padding[axis][0]
        first = max(0, -(offset // stride))
        count = max(0, min(near, -((offset - far) // stride)) - first)
        start = first * stride + offset
        dense, strided = slice(first, first + count), slice(start, start + count * stride, stride)
        return (dense, strided) if self.transposed else (strided, dense)
