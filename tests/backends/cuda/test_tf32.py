"""With `tf32=True`, float products and convolutions round their operands and use tensor cores."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.backends.cuda.binaries import compiled
from tests.backends.cuda.plans import as_card, planned, skip_unless_it_runs
from tests.support import targets
from tests.support.guards import apply, assert_close, compute
from tests.support.plans import product

SLOW = pytest.mark.slow


@pytest.fixture
def device():
    opened = targets.shared_device("cuda", tf32=True)
    skip_unless_it_runs(opened, 80)
    return opened


def in_tf32(x):
    """To ten bits after the leading one, with halves away from zero."""
    fractions, exponents = np.frexp(x.astype(np.float64))
    return np.ldexp(np.trunc(fractions * 2**11 + np.copysign(0.5, fractions)), exponents - 11)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((65, 260), (260, 63)),
        ((9, 2052), (2052, 3)),
        pytest.param((2, 1, 5, 33), (3, 33, 257), marks=SLOW),
    ],
    ids=["ragged", "split", "batched and unaligned"],
)
def test_a_product_is_that_of_the_rounded_operands(device, normal, left, right):
    a, b = normal(*left), normal(*right)
    assert_close(apply(device, "matmul", a, b), in_tf32(a) @ in_tf32(b))


def test_large_tiles_of_weights_with_an_epilogue(device, normal):
    x, w, bias = normal(150, 68), normal(131, 68), normal(131)

    def layer(b):
        return b.relu(b.add(b.mul_mat(b.upload(x), b.upload(w)), b.upload(bias)))

    with as_card(device, multiprocessors=1):
        assert_close(compute(device, layer), np.maximum(in_tf32(x) @ in_tf32(w).T + bias, 0))


def test_a_convolution_is_that_of_the_rounded_operands(device, normal):
    image, filters = normal(2, 5, 11, 9), normal(7, 5, 3, 3)
    padded = np.pad(in_tf32(image), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.einsum("ncyxij,fcij->nfyx", windows, in_tf32(filters))
    assert_close(apply(device, "conv", image, filters, padding=1), expected)


@pytest.mark.parametrize(
    ("settings", "architecture", "kernel"),
    [
        ({"tf32": True}, 80, "matmul_tf32"),
        ({}, 80, "matmul"),
        ({"tf32": True}, 75, "matmul"),
        ({"tf32": True, "activations": "f32"}, 80, "matmul"),
    ],
)
def test_it_runs_only_if_asked_for_and_never_in_exact_mode(settings, architecture, kernel):
    device = targets.shared_device("cuda", **settings)
    (launch,) = planned(device, product("f32", 4096, 4096, 4096), architecture)
    assert launch.kernel.name == kernel


@pytest.mark.parametrize(
    "architecture",
    [90, *(pytest.param(n, marks=[SLOW, pytest.mark.platforms]) for n in (80, 86, 120))],
)
def test_the_loop_is_tensor_core_work_and_nothing_spills(device, architecture):
    (launch,) = planned(device, product("f32", 4096, 4096, 4096), architecture)
    binary = compiled(launch.kernel, architecture)
    loop = binary.loop("HMMA")
    assert sum(op.startswith("HMMA") for op in loop) == 64
    assert not any(op.startswith("FFMA") for op in loop)
    assert binary.resources["STACK"] == 0
