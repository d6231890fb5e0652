"""Resize, whose places are known on the host."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.graph.op import Array, Tensor
from trueno.graph.resampling import FILTERS, resample
from trueno.graph.rules import axis_index, require
from trueno.onnx.budget import MOST_VALUES
from trueno.onnx.ops.layout import sliced
from trueno.onnx.ops.table import Call, Floats, Ints, along, op

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LARGEST_DENOMINATOR = 4096


def _as_meant(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/10 for 0.3, if there is one."""
    simple = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(simple) == np.float32(number) else Fraction(number)


def _line(
    mode: str, old: int, new: int, scale: Fraction, crop: Sequence[Fraction]
) -> tuple[Fraction, Fraction]:
    """The place of the first new value among the old ones, and the distance to the next."""
    zero, step = Fraction(0), 1 / scale
    centered = (step - 1) / 2
    corner_to_corner = Fraction(old - 1, max(new - 1, 1))
    match mode:
        case "half_pixel":
            return centered, step
        case "half_pixel_symmetric":
            return centered + (old - new * step) / 2, step
        case "pytorch_half_pixel":
            return centered if new > 1 else zero, step
        case "tf_half_pixel_for_nn":
            return step / 2, step
        case "asymmetric":
            return zero, step
        case "align_corners":
            return zero, corner_to_corner
        case "tf_crop_and_resize":
            start, end = crop
            first = start if new > 1 else (start + end) / 2
            return first * (old - 1), (end - start) * corner_to_corner
    raise InvalidValueError(f"coordinate_transformation_mode is {mode!r}")


def _places(first: Fraction, step: Fraction, count: int) -> Array:
    """Each is one division of whole numbers, so a place that is a tie comes out as one."""
    denominator = math.lcm(first.denominator, step.denominator)
    numerators = float(first * denominator) + float(step * denominator) * np.arange(count)
    return numerators / float(denominator)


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
    if sizes:
        factors = [Fraction(new, old) for old, new in zip(olds, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            common = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](factors)
            factors = [common] * len(axes)
            sizes = [math.floor(old * common + Fraction(1, 2)) for old in olds]
    else:
        factors = [_as_meant(scale) for scale in scales or ()]
        # In float32, as ONNX's shape inference has it.
        sizes = [
            math.floor(np.float32(old) * np.float32(factor))
            for old, factor in zip(olds, factors, strict=True)
        ]
    require(max(sizes, default=0) < MOST_VALUES, f"the sizes {sizes} are too large")
    outside: Tensor = False
    for axis, old, new, scale, crop in zip(axes, olds, sizes, factors, crops.tolist(), strict=True):
        if not new:
            x = sliced(x, axis, 0)
            continue
        places = _places(*_line(transform, old, new, scale, list(map(_as_meant, crop))), new)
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
            blur = max(float(1 / scale), 1) if antialias else 1
            x = resample(x, axis, places, weigh, radius, blur, not exclude_outside)
    return np.where(outside, extrapolation_value, x) if np.any(outside) else x


@op("Upsample")
def upsample(call: Call, x: Tensor, scales: Floats, *, mode: str) -> Tensor:
    return resize(call, x, scales=scales, mode=mode)
