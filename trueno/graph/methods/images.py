"""Pooling, resizing and norms, for tensors of (images, channels, axes...)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from trueno.core.numbers import real_number, whole_number
from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.methods.windows import Paddings, Setting, for_each_axis, paddings
from trueno.graph.op import Tensor
from trueno.graph.ops.pooling import MaxPool, SumPool
from trueno.graph.resampling import FILTERS, resample
from trueno.graph.rules import floats, require


class ImageMethods(Builder[Id]):
    def max_pool(
        self,
        x: Id,
        size: Setting,
        *,
        stride: Setting | None = None,
        padding: Paddings = 0,
        dilation: Setting = 1,
    ) -> Id:
        """The largest value of each window. Settings are as for `conv`; `stride` is `size`."""
        axes = _spatial_axes(self, "max_pool", x)
        return queue(self, MaxPool(*_window(axes, size, stride, padding, dilation)), x)

    def avg_pool(
        self,
        x: Id,
        size: Setting,
        *,
        stride: Setting | None = None,
        padding: Paddings = 0,
        count_padding: bool = True,
    ) -> Id:
        """The mean of each window, in which the padding counts as zeros or not at all."""
        axes = _spatial_axes(self, "avg_pool", x)
        pool = SumPool(*_window(axes, size, stride, padding, 1))
        factors = pool.averaging(x.shape, pool.padding if count_padding else ((0, 0),) * axes)
        return queue(self, pool, x, graph_of(self).constant(factors))

    def resize(
        self,
        x: Id,
        size: Setting,
        mode: str = "nearest",
        *,
        align_corners: bool = False,
        antialias: bool = False,
    ) -> Id:
        """New sizes for the axes after the channels, as PyTorch's `interpolate` makes them.

        `mode` is "nearest", "linear" or "cubic".
        """
        sizes = for_each_axis("size", size, _spatial_axes(self, "resize", x))
        require(min(*sizes, *x.shape[2:]) > 0, f"resize: cannot make {sizes} of shape {x.shape}")
        require(
            mode in FILTERS or (mode == "nearest" and not (align_corners or antialias)),
            f"resize: mode is {mode!r}; use 'linear', 'cubic', or 'nearest' with no options",
        )
        result: Tensor = x
        for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
            steps = np.arange(new)
            if mode == "nearest":
                result = np.take(result, steps * old // new, axis)
            elif old != new:
                ratio = (old - 1) / max(new - 1, 1) if align_corners else old / new
                places = steps * ratio if align_corners else (steps + 0.5) * ratio - 0.5
                weigh, radius = FILTERS[mode]
                weigh = partial(weigh, slope=-0.5) if antialias and mode == "cubic" else weigh
                blur = max(ratio, 1) if antialias else 1
                result = resample(result, axis, places, weigh, radius, blur, not antialias)
        return cast(Id, result)

    def batch_norm(
        self, x: Id, gamma: Id, beta: Id, mean: Id, variance: Id, eps: float = 1e-5
    ) -> Id:
        """(x - mean) / sqrt(variance + eps) * gamma + beta, with a value of each for a channel."""
        given = {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
        gain, shift, center, spread = _by_channel(self, "batch_norm", x, eps, given)
        return cast(Id, (x - center) * (gain / np.sqrt(spread + eps)) + shift)

    def group_norm(self, x: Id, gamma: Id, beta: Id, groups: int, eps: float = 1e-5) -> Id:
        """`batch_norm` by the mean and variance of each image's `groups` runs of channels."""
        gain, shift = _by_channel(self, "group_norm", x, eps, {"gamma": gamma, "beta": beta})
        require(
            whole_number("groups", groups) > 0 and x.shape[1] % groups == 0,
            f"group_norm: {x.shape[1]} channels do not divide into {groups} groups",
        )
        runs = cast(Tensor, x).reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
        # The difference is written twice, so that it is computed where it is read and never stored.
        mean = runs.mean(-1, keepdims=True)
        variance = np.square(mean - runs).mean(-1, keepdims=True)
        return cast(Id, ((runs - mean) / np.sqrt(variance + eps)).reshape(x.shape) * gain + shift)

    def instance_norm(self, x: Id, gamma: Id, beta: Id, eps: float = 1e-5) -> Id:
        """`group_norm` with a group for each channel."""
        return self.group_norm(x, gamma, beta, graph_of(self).node(gamma).size, eps)


def _spatial_axes(builder: Builder[Id], name: str, x: Id) -> int:
    axes = len(graph_of(builder).node(x).shape) - 2
    require(axes > 0, f"{name}: x has shape {x.shape}, not (images, channels, axes...)")
    return axes


def _window(
    axes: int, size: Setting, stride: Setting | None, padding: Paddings, dilation: Setting
) -> tuple[Any, ...]:
    return (
        for_each_axis("size", size, axes),
        for_each_axis("stride", size if stride is None else stride, axes),
        paddings("padding", padding, axes),
        for_each_axis("dilation", dilation, axes),
    )


def _by_channel(
    builder: Builder[Id], name: str, x: Id, eps: float, given: dict[str, Id]
) -> Sequence[Tensor]:
    floats(*map(graph_of(builder).node, (x, *given.values())))
    require(0 <= real_number("eps", eps) < math.inf, f"{name}: eps is {eps}, not 0 or more")
    for label, values in given.items():
        require(
            x.ndim > 1 and values.shape == x.shape[1:2],
            f"{name}: {label} {values.shape} is not one value for each channel of x {x.shape}",
        )
    return [cast(Tensor, v).reshape(v.size, *[1] * (x.ndim - 2)) for v in given.values()]
