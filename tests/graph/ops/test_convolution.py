import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import trueno
from tests.support import oracles, targets
from tests.support.guards import apply, assert_close, compute


def torchs(x, w, bias=None, *, padding=0, transposed=False, **options):
    """PyTorch's, in float64. It pads both ends alike, so other paddings are done around it."""
    axes = x.ndim - 2
    pairs = [np.broadcast_to(p, 2) for p in ([padding] * axes if np.isscalar(padding) else padding)]
    tensors = [None if a is None else torch.from_numpy(oracles.wide(a)) for a in (x, w, bias)]
    flat = [int(end) for pair in pairs[::-1] for end in pair]
    if not transposed:
        tensors[0] = torch.nn.functional.pad(tensors[0], flat)
        return getattr(torch, f"conv{axes}d")(*tensors, **options).numpy()
    whole = getattr(torch, f"conv_transpose{axes}d")(*tensors, **options)
    return torch.nn.functional.pad(whole, [-end for end in flat]).numpy()


CASES = {
    "3x3": ((2, 5, 9, 8), (67, 5, 3, 3), {"padding": 1}),
    "1x1": ((2, 8, 7, 7), (21, 8, 1, 1), {}),
    "uneven": (
        (1, 6, 13, 10),
        (10, 3, 3, 3),
        {"stride": (2, 3), "dilation": (2, 1), "padding": [(0, 3), (2, -1)], "groups": 2},
    ),
    "depthwise": ((2, 5, 17, 9), (5, 1, 3, 3), {"padding": 1, "groups": 5}),
    "one axis": ((1, 4, 257), (7, 4, 5), {"stride": 2, "padding": 2}),
    "three axes": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"padding": (0, 1, 1)}),
    "transposed": (
        (2, 4, 5, 6),
        (4, 9, 3, 2),
        {"transposed": True, "stride": (2, 3), "padding": 1, "output_padding": 1, "groups": 2},
    ),
    "deep enough to split": ((1, 384, 3, 3), (6, 384, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "name", targets.select("cpu", "native", "vulkan", "vulkan-gpu-tiles", "cuda")
)
def test_conv_is_pytorchs(name, normal, case):
    x, w, options = CASES[case]
    x, w = normal(*x), normal(*w) / np.float32(np.prod(w[1:]) ** 0.5)
    result = apply(targets.shared_device(name), "conv", x, w, **options)
    assert_close(result, torchs(x, w, **options))


@settings(max_examples=150)
@given(data=st.data(), axes=st.integers(1, 3), groups=st.integers(1, 3), transposed=st.booleans())
def test_the_meaning_is_pytorchs_for_any_settings(data, axes, groups, transposed):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 2 * groups, *each(1, 6)), np.float32)
    w = rng.standard_normal((*((2 * groups, 3) if transposed else (3 * groups, 2)), *each(1, 3)))
    options = {"stride": each(1, 3), "dilation": each(1, 2), "groups": groups}
    options |= {"transposed": transposed, "padding": list(zip(each(0, 3), each(0, 3), strict=True))}
    bias = rng.standard_normal(3 * groups)
    try:
        expected = torchs(x, w, bias, **options)
    except RuntimeError:
        assume(False)
    assume(expected.size)
    assert_close(apply(targets.shared_device("cpu"), "conv", x, w, bias, **options), expected)


def test_a_bias_a_residual_and_an_activation_need_no_launch(device, normal):
    x, w, bias, skip = normal(2, 4, 6, 6), normal(9, 4, 3, 3), normal(9), normal(2, 9, 6, 6)

    def build(b):
        return b.relu(b.add(b.upload(skip), b.conv(*map(b.upload, (x, w, bias)), padding=1)))

    before = device.stats.launches
    result = compute(device, build, fused=True)
    assert_close(result, np.maximum(torchs(x, w, bias, padding=1) + skip, 0))
    assert targets.is_numpy(device) or device.stats.launches - before == 1


def test_a_nan_reaches_only_the_windows_that_hold_it(gpu, normal):
    x, w = normal(2, 5, 9, 8), normal(67, 5, 3, 3)
    x[0, 0, 0, 0], x[1, 4, 8, 7] = np.nan, np.inf
    assert_close(apply(gpu, "conv", x, w, padding=1), torchs(x, w, padding=1), 1e-4)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((4, 9), (2, 4), {}, "not two axes and one to three more"),
        ((1, 4, 9), (2, 4, 3, 3), {}, "both need"),
        ((1, 4, 9), (2, 3, 3), {}, "x has 4 channels"),
        ((1, 4, 9), (3, 2, 3), {"groups": 2}, "as many filters in each"),
        ((1, 4, 2), (2, 4, 3), {}, "no room for the window"),
        ((1, 4, 9), (2, 4, 3), {"stride": 0}, "at least 1"),
        ((1, 4, 9), (2, 4, 3), {"stride": (1, 2)}, "stride is"),
        ((1, 4, 9), (2, 4, 3), {"stride": 1.5}, "whole number"),
        ((1, 4, 9), (2, 4, 3), {"padding": "same"}, "padding is 'same'"),
        ((1, 4, 9), (2, 4, 3), {"output_padding": 1}, "needs transposed"),
    ],
)
def test_a_wrong_convolution_is_refused_with_the_cause(x, w, options, message):
    g = trueno.ComputeGraph()
    with pytest.raises(trueno.TruenoError, match=message):
        g.conv(g.input("x", x), g.input("w", w), **options)
