"""Resize, whose places are known on the host."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from trueno.graph.op import Array, Tensor
from trueno.graph.resampling import FILTERS, resample
from trueno.graph.rules import axis_index, require
from trueno.onnx.ops.table import Call, Floats, Ints, along, op

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(mode: str, old: int, new: int, scale: float, crop: Sequence[float]) -> Array:
    """Where each new value lies among the old. In float32, since ties must fall as elsewhere."""
    steps, factor, (start, end) = np.arange(new, dtype=np.float32), np.float32(scale), crop
    centered = (steps + 0.5) / factor - 0.5
    spread = steps * (old - 1) / (new - 1) if new > 1 else steps
    places = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centered if new > 1 else steps,
        "tf_half_pixel_for_nn": (steps + 0.5) / factor,
        "asymmetric": steps / factor,
        "align_corners": spread,
        "tf_crop_and_resize": start * (old - 1)
        + (end - start) * (spread if new > 1 else steps + (old - 1) / 2),
    }
    require(mode in places, f"coordinate_transformation_mode is {mode!r}")
    return np.asarray(places[mode], np.float64)


@op("Resize")
def resize(
    call: Call,
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    # Opset 10 had no region.
    scales = roi if call.version < 11 and roi else scales
    axes = [axis_index(axis, x.shape) for axis in axes or range(x.ndim)]
    olds, transform = [x.shape[axis] for axis in axes], coordinate_transformation_mode
    require(mode in ("nearest", *FILTERS), f"mode is {mode!r}")
    require(nearest_mode in _ROUNDINGS, f"nearest_mode is {nearest_mode!r}")
    require(len(sizes or scales or ()) == len(axes), f"it needs {len(axes)} scales or sizes")
    whole = [0.0] * len(axes) + [1.0] * len(axes)
    crops = np.reshape(roi if roi and transform == "tf_crop_and_resize" else whole, (2, -1)).T
    if not sizes:
        scales = scales or []
        sizes = [
            math.floor(np.float32(old) * np.float32(scale))
            for old, scale in zip(olds, scales, strict=True)
        ]
    else:
        scales = [new / old for old, new in zip(olds, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [
                {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](scales)
            ] * len(axes)
            sizes = [math.floor(old * scales[0] + 0.5) for old in olds]
    outside: Tensor = False
    for axis, old, new, scale, crop in zip(axes, olds, sizes, scales, crops.tolist(), strict=True):
        places = _places(transform, old, new, scale, crop)
        if np.array_equal(places, np.arange(old)):
            continue
        if transform == "tf_crop_and_resize":
            outside = outside | along((places < 0) | (places > old - 1), axis, x.ndim)
        if mode == "nearest":
            rounding = _ROUNDINGS["ceil" if call.version < 11 and scale < 1 else nearest_mode]
            x = np.take(x, rounding(places).astype(int).clip(0, old - 1), axis)
        else:
            weigh, radius = FILTERS[mode]
            weigh = partial(weigh, slope=cubic_coeff_a) if mode == "cubic" else weigh
            blur = max(1 / scale, 1) if antialias else 1
            x = resample(x, axis, places, weigh, radius, blur, not exclude_outside)
    return np.where(outside, extrapolation_value, x) if np.any(outside) else x


@op("Upsample")
def upsample(call: Call, x: Tensor, scales: Floats, *, mode: str) -> Tensor:
    return resize(call, x, scales=scales, mode=mode)
