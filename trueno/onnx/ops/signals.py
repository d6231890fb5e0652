"""Fourier transforms, as matrix products, and mel filters."""

import numpy as np

from trueno.graph.op import Array, Tensor
from trueno.graph.rules import axis_index, require
from trueno.onnx.elements import Element, Typed
from trueno.onnx.ops.products import product
from trueno.onnx.ops.table import Float, Int, op, take

MOST_POINTS = 8192


def _turns(count: int, period: int) -> Array:
    """The cosines and sines of whole multiples of a turn / period, exact where they are zero."""
    angles = np.arange(period) * (2 * np.pi / period)
    table = np.stack([np.cos(angles), np.sin(angles)]).round(15)
    return table[:, np.outer(np.arange(count), np.arange(period)) % period]


def _transform(x: Tensor, length: int, onesided: bool, inverse: bool = False) -> Tensor:
    """Of (..., points, 1 or 2), which is cut or filled with zeros to `length`."""
    require(x.shape[-1] in (1, 2), "the last axis must have 1 value, or 2 for complex ones")
    require(0 < length <= MOST_POINTS, f"the length is {length}; it can be 1 to {MOST_POINTS}")
    half = length // 2 + 1
    x = x[..., : half if onesided and inverse else length, :]
    points, parts = x.shape[-2:]
    cos, sin = _turns(points, length)
    sin = sin if inverse else -sin
    # By the input's point and part, and then the result's.
    matrix = np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1)
    if onesided and inverse:
        # Each frequency stands for its mirror image too, unless it is its own.
        twice = np.where(2 * np.arange(points) % length, np.float32(2), np.float32(1))
        matrix = matrix[..., :1] * twice[:, None, None, None]
    elif onesided:
        matrix = matrix[:, :, :half]
    y = product(x.reshape(*x.shape[:-2], points * parts), matrix.reshape(points * parts, -1))
    return (y / length if inverse else y).reshape(*x.shape[:-2], *matrix.shape[2:])


@op("DFT")
def dft(
    x: Tensor, length: Int | None = None, axis: Int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    axis = axis_index(-2 if axis is None else axis, x.shape)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    return np.moveaxis(
        _transform(np.moveaxis(x, axis, -2), length, bool(onesided), bool(inverse)), -2, axis
    )


@op("STFT")
def stft(
    x: Tensor, step: Int, window: Tensor = None, length: Int | None = None, *, onesided: int
) -> Tensor:
    # Exporters leave out the last axis of a real signal.
    x = x[..., None] if x.ndim == 2 else x
    length = length or (x.shape[1] if window is None else len(window))
    frames = take(x, np.arange(0, x.shape[1] - length + 1, step)[:, None] + np.arange(length), 1)
    return _transform(
        frames if window is None else frames * window[:, None], length, bool(onesided)
    )


@op("MelWeightMatrix")
def mel_weight_matrix(
    bands: Int, length: Int, rate: Int, lowest: Float, highest: Float, *, output_datatype: Element
) -> Typed:
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    bins, (left, peak, right) = (
        np.arange(length // 2 + 1)[:, None],
        (edges[n:][:bands] for n in range(3)),
    )
    rising, falling = (
        (bins - left) / np.maximum(peak - left, 1),
        (right - bins) / np.maximum(right - peak, 1),
    )
    return Typed(np.where(bins == peak, 1, np.minimum(rising, falling).clip(0)), output_datatype)
