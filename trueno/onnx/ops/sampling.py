"""Ops that read images at fractional places which are data."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import CheckIndex
from trueno.graph.resampling import FILTERS
from trueno.graph.rules import require
from trueno.onnx.ops.table import Call, along, apply, op, take
from trueno.onnx.ops.windows import WINDOW, window_grid, window_of


def _whole(x: Tensor) -> Tensor:
    return x.astype(np.int32)


def _terms(
    x: Tensor,
    planes: Tensor,
    places: Sequence[Tensor],
    mode: str = "linear",
    inward: Callable[[Tensor, int], Tensor] | None = None,
) -> list[Tensor]:
    """The weighted neighbours whose sum is x[plane, *place]. The indices broadcast together.

    A neighbour that lies outside is zero, unless `inward` moves it.
    """
    choices = []
    for place, size in zip(places, x.shape[1:], strict=True):
        if mode == "nearest":
            taps = [(np.rint(place), 1.0)]
        else:
            weigh, radius = FILTERS[mode]
            nearby = (np.floor(place) + n for n in range(1 - radius, radius + 1))
            taps = [(tap, weigh(tap - place)) for tap in nearby]
        moved = [(inward(tap, size) if inward else tap, weight) for tap, weight in taps]
        choices.append(
            [
                (
                    _whole(np.clip(np.nan_to_num(tap), 0, size - 1)),
                    np.where((tap >= 0) & (tap < size), weight, 0.0),
                )
                for tap, weight in moved
            ]
        )
    terms = []
    for corner in itertools.product(*choices):
        flat = 0
        for (tap, _), size in zip(corner, x.shape[1:], strict=True):
            flat = flat * size + tap
        values = take(x.ravel(), planes * math.prod(x.shape[1:]) + flat)
        terms.append(values * math.prod(weight for _, weight in corner))
    return terms


def _planes(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


@op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    mode = mode.removeprefix("bi")
    require(mode in ("nearest", *FILTERS), f"mode is {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"padding_mode is {padding_mode!r}")
    require(grid.shape[-1] == x.ndim - 2, "the grid needs a coordinate for each axis")
    margin = 0 if align_corners else 0.5

    def inward(place: Tensor, size: int) -> Tensor:
        if padding_mode == "reflection" and (span := size - 1 + 2 * margin):
            turns = (place + margin) / (2 * span)
            place = abs(place + margin - np.rint(turns) * (2 * span)) - margin
        return np.clip(place, 0, size - 1)

    places = [
        (grid[:, None, ..., ~axis] + 1) * ((size - 1) / 2 + margin) - margin
        for axis, size in enumerate(x.shape[2:])
    ]
    moves = None if padding_mode == "zeros" else inward
    if moves and mode != "cubic":
        places = list(map(moves, places, x.shape[2:]))
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return sum(_terms(_planes(x), planes, places, mode, moves))


@op("RoiAlign")
def roi_align(
    call: Call,
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    require(mode in ("avg", "max"), f"mode is {mode!r}, not avg or max")
    bins, is_centered = (
        np.array([output_height, output_width]),
        coordinate_transformation_mode == "half_pixel",
    )
    if not len(rois):
        return np.zeros((0, x.shape[1], *bins), np.float32)
    corners = rois.reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * is_centered
    starts, spans = corners[:, 0], corners[:, 1] - corners[:, 0]
    steps = (spans if is_centered else np.maximum(spans, 1)) / bins.astype(np.float32)
    counts = (
        np.full(steps.shape, float(sampling_ratio))
        if sampling_ratio
        else np.maximum(np.ceil(steps), 1)
    )
    (most,) = call.trace.known(counts.max(0))
    # The axes are the region, the channel, the bin's row and column, and the sample's.
    places, used, inside = [], True, True
    for axis, size in enumerate(x.shape[2:]):
        start, step, count = (along(part[:, axis], 0, 6) for part in (starts, steps, counts))
        bin_, sample = (
            along(np.arange(bins[axis]), 2 + axis, 6),
            along(np.arange(most[axis]), 4 + axis, 6),
        )
        place = start + (bin_ + (sample + 0.5) / count) * step
        used, inside = used & (sample < count), inside & (place >= -1) & (place <= size)
        places.append(np.clip(place, 0, size - 1))
    planes = along(apply(CheckIndex(len(x)), images), 0, 6) * x.shape[1] + along(
        np.arange(x.shape[1]), 1, 6
    )
    terms = _terms(_planes(x), planes, places)
    if mode == "max":
        largest = np.where(inside, np.stack(terms).max(0), 0.0)
        return np.where(used, largest, -np.inf).max((4, 5))
    return np.where(used & inside, sum(terms), 0.0).sum((4, 5)) / along(counts.prod(1), 0, 4)


@op("DeformConv", settings=WINDOW)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    *,
    group: int,
    offset_group: int,
    **settings: Any,
) -> Tensor:
    window = window_of(x.shape[2:], **settings | {"kernel_shape": weight.shape[2:]})
    axes, (images, channels), sizes = x.ndim - 2, x.shape[:2], offsets.shape[2:]
    # The axes are the image, the group of offsets, the channel in it, the tap and the pixel.
    shifts = offsets.reshape(images, offset_group, 1, -1, axes, math.prod(sizes))
    places = [
        shifts[..., axis, :]
        + np.broadcast_to(steps, window.size + sizes)
        .reshape(math.prod(window.size), -1)
        .astype(np.float32)
        for axis, steps in enumerate(window_grid(window, x.shape))
    ]
    planes = np.arange(images * channels).reshape(images, offset_group, -1, 1, 1)
    columns: Tensor = sum(_terms(_planes(x), planes, places))
    columns = columns if mask is None else columns * mask.reshape(places[0].shape)
    filters = weight.reshape(group, len(weight) // group, -1)
    y = (filters @ columns.reshape(images, group, -1, math.prod(sizes))).reshape(images, -1, *sizes)
    return y if bias is None else y + along(bias, 1, x.ndim)
