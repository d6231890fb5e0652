import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import trueno
from tests.support import oracles
from tests.support.guards import apply, assert_close, compute

SIZES = (1, 3, 63, 65, 257)
UNARY = {
    "relu": ("relu", {}, lambda x: np.where(x > 0, x, 0)),
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.2}, lambda x: np.maximum(x, 0.2 * x)),
    "elu": ("elu", {"alpha": 1.5}, lambda x: np.maximum(x, 0) + 1.5 * np.expm1(np.minimum(x, 0))),
    "sigmoid": ("sigmoid", {}, oracles.sigmoid),
    "tanh": ("tanh", {}, np.tanh),
    "silu": ("silu", {}, oracles.silu),
    "swish": ("swish", {}, oracles.silu),
    "gelu": ("gelu", {}, oracles.gelu),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}, oracles.gelu_tanh),
    "clip": ("clip", {"low": -0.5, "high": 2}, lambda x: np.clip(x, -0.5, 2)),
    "clip_below": ("clip", {"low": 0.25}, lambda x: np.maximum(x, 0.25)),
    "scale": ("scale", {"factor": -2.5}, lambda x: -2.5 * x),
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "swiglu": lambda gate, up: oracles.silu(gate) * up,
}


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops_are_finite_and_right_from_tiny_to_huge(device, normal, name):
    op, options, oracle = UNARY[name]
    extremes = np.float32([0, 1e-6, 0.24, 0.26, 45, 1e4])
    x = np.concatenate([3 * normal(257), extremes, -extremes])
    assert_close(apply(device, op, x, **options), oracle(oracles.wide(x)), 2e-6)


def test_exp_and_sqrt(device, normal):
    x = 5 * normal(65, 4)
    np.testing.assert_allclose(apply(device, "exp", x), np.exp(oracles.wide(x)), rtol=1e-5)
    np.testing.assert_allclose(apply(device, "sqrt", x * x), np.abs(x), rtol=1e-6)


def test_halves_are_rounded_to_even(device):
    """Adding a half before rounding down would also change the last two, by its own rounding."""
    x = np.float32([0.5, 1.5, 2.5, 4.5, 0.49999997, 2**23 + 1])
    x = np.concatenate([x, -x])
    rounded = trueno.jit(lambda values: np.rint(values), device=device)(x)
    assert rounded.tolist() == np.rint(x).tolist()


def test_tanh_keeps_its_relative_accuracy_near_zero(device):
    x = np.float32([1e-8, -1e-5, 1e-3, 0.1, -0.13])
    np.testing.assert_allclose(apply(device, "tanh", x), np.tanh(oracles.wide(x)), rtol=1e-5)


@pytest.mark.parametrize("op", BINARY)
def test_binary_ops(device, normal, op):
    a, b = normal(63, 4), normal(63, 4)
    assert_close(apply(device, op, a, b), BINARY[op](oracles.wide(a), b))


@pytest.mark.parametrize("size", SIZES)
def test_awkward_sizes_write_nothing_past_the_end(device, normal, size):
    for other in SIZES:
        a, b = normal(size, other), normal(other)
        assert_close(apply(device, "add", a, b), a + b)


@settings(max_examples=12)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=4))
def test_broadcasting_is_numpys(device, normal, shapes):
    a, b = (normal(*shape) for shape in shapes.input_shapes)
    assert_close(apply(device, "sub", a, b), a - b)


@pytest.mark.parametrize("shape", [(3, 1), (8,), (), (2, 1, 1)])
def test_broadcasting_with_vector_loads(device, normal, shape):
    a, b = normal(*shape), normal(2, 3, 8)
    assert_close(apply(device, "sub", a, b), a - b)


def test_a_tensor_may_be_both_inputs(device, normal):
    x = normal(65)
    assert_close(compute(device, lambda b: b.add(same := b.upload(x), same)), 2 * x, 0)


@pytest.mark.parametrize("factor", [5, 5.0, np.float64(5), np.float32(5), np.int64(5), np.array(5)])
def test_scale_takes_any_kind_of_number(device, factor):
    assert apply(device, "scale", [1, -2], factor=factor).tolist() == [5, -10]


def test_nan_survives_relu_and_clip(device):
    x = np.float32([np.nan, 1])
    assert np.isnan(apply(device, "relu", x)).tolist() == [True, False]
    assert np.isnan(apply(device, "clip", x, low=0, high=2)).tolist() == [True, False]


def test_the_grid_folds_past_65535_workgroups(device, rng):
    x = rng.standard_normal(2**24 + 1, np.float32)
    x[-1] = 7
    assert np.array_equal(apply(device, "relu", x), np.maximum(x, 0))
