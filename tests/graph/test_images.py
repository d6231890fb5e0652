"""Pools, resizing and the norms over channels give what PyTorch gives."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import trueno
from tests.support import targets
from tests.support.guards import apply, assert_close


@pytest.fixture(params=targets.select("cpu", "vulkan"))
def device(request):
    return targets.shared_device(request.param)


def doubles(*arrays):
    return [torch.from_numpy(x).double() for x in arrays]


@pytest.mark.parametrize("shape", [(2, 3, 65), (2, 3, 9, 17), (1, 2, 5, 6, 7)])
def test_pools(device, normal, shape):
    x, axes = normal(*shape), len(shape) - 2
    largest, mean = (getattr(functional, f"{kind}_pool{axes}d") for kind in ("max", "avg"))
    found = apply(device, "max_pool", x, size=3, stride=2, padding=1, dilation=2)
    assert_close(found, largest(*doubles(x), 3, 2, 1, 2))
    for counts in (False, True):
        found = apply(device, "avg_pool", x, size=3, padding=1, count_padding=counts)
        assert_close(found, mean(*doubles(x), 3, padding=1, count_include_pad=counts))


@pytest.mark.parametrize(
    ("mode", "theirs", "options"),
    [
        ("nearest", "nearest", {}),
        ("linear", "bilinear", {}),
        ("linear", "bilinear", {"align_corners": True}),
        ("linear", "bilinear", {"antialias": True}),
        ("cubic", "bicubic", {}),
        ("cubic", "bicubic", {"antialias": True}),
    ],
)
def test_resize(device, normal, mode, theirs, options):
    x = normal(2, 3, 17, 5)
    expected = functional.interpolate(*doubles(x), (6, 13), mode=theirs, **options)
    assert_close(apply(device, "resize", x, size=(6, 13), mode=mode, **options), expected)


def test_norms(device, normal):
    x, gamma, beta, mean, variance = 100 + normal(2, 6, 5, 13), *normal(3, 6), abs(normal(6))
    wide, *gains = doubles(x, gamma, beta)
    expected = functional.batch_norm(wide, *doubles(mean, variance), *gains)
    assert_close(apply(device, "batch_norm", x, gamma, beta, mean, variance), expected)
    found = apply(device, "group_norm", x, gamma, beta, groups=2)
    assert_close(found, functional.group_norm(wide, 2, *gains), 1e-4)
    found = apply(device, "instance_norm", x, gamma, beta)
    assert_close(found, functional.instance_norm(wide, None, None, *gains), 1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, v: v.max_pool(2), r"not \(images, channels, axes...\)"),
        (lambda x, v: x.max_pool(9), "does not fit a window"),
        (lambda x, v: x.avg_pool((2, 2, 2)), "needs 1 number or 2"),
        (lambda x, v: x.avg_pool(2, stride=0), "1 or more"),
        (lambda x, v: x.resize(4, "area"), "mode is 'area'"),
        (lambda x, v: x.resize(0), "cannot make"),
        (lambda x, v: x.group_norm(v, v, 4), "6 channels do not divide into 4"),
        (lambda x, v: x.batch_norm(v, v, v[:3], v), r"mean \(3,\) is not one value for each"),
    ],
)
def test_bad_settings_are_named(build, message):
    g = trueno.ComputeGraph()
    with pytest.raises(trueno.TruenoError, match=message):
        build(g.input("x", (1, 6, 4, 4)), g.constant(np.ones(6)))
