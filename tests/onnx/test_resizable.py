"""On the native CPU, one lowering serves many shapes."""

import numpy as np
import pytest

import trueno
from tests.onnx.real import oracle
from tests.onnx.support import assert_matches, model
from tests.support import targets
from trueno.core.errors import OutOfRangeError
from trueno.onnx.network import programs_of

BY_HEAD = "r = Reshape(x, by_head) h = Transpose <perm = [0, 2, 1, 3]> (r)"
#: From x, of (n, m, 32), to y.
NETWORKS = {
    "a product": "p = MatMul(x, matrix) y = Relu(p)",
    "attention": f"""{BY_HEAD} k = Transpose <perm = [0, 1, 3, 2]> (h) s = MatMul(h, k)
        w = Softmax(s) y = MatMul(w, h)""",
    "one query": f"""{BY_HEAD} k = Transpose <perm = [0, 1, 3, 2]> (h) q = Slice(h, zero, one, two)
        s = MatMul(q, k) w = Softmax(s) y = MatMul(w, h)""",
    "views that divide": "t = Transpose(x) f = Reshape(t, flat) g = Reshape(x, flat) y = Sub(f, g)",
    "a join": "j = Concat <axis = 1> (x, x) y = Slice(j, one, flat, one)",
    "sums": "a = ReduceSum(x, one) b = ReduceMax(x, zero) y = Mul(a, b)",
    "a convolution": "t = Transpose <perm = [0, 2, 1]> (x) y = Conv <pads = [1, 1]> (t, filters)",
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_few_plans_give_what_onnx_runtime_gives_for_any_shape(rng, normal, name):
    constants = {"by_head": [0, 0, 2, 16], "flat": [-1], "zero": [0], "one": [1], "two": [2]}
    weights = {"matrix": normal(32, 40), "filters": normal(8, 32, 3)}
    text = f"(float[n,m,32] x) => (float[] y) {{ {NETWORKS[name]} }}"
    made = model(text, **constants, **weights)
    network, expected = trueno.onnx.load(made, targets.shared_device("native")), oracle(made)
    plans = set()
    for n, m in zip(rng.integers(1, 6, 120), rng.integers(2, 300, 120), strict=True):
        inputs = {"x": normal(n, m, 32)}
        assert_matches(network.run_sync(inputs), expected(inputs))
        plans.update(programs_of(network).latest)
    assert len(plans) <= 20


def test_a_fault_names_the_limit_of_the_shape_at_hand():
    text = "(float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    network = trueno.onnx.load(model(text), targets.shared_device("native"))
    for size in range(5, 12):
        x = np.arange(size, dtype=np.float32)
        assert network.run_sync({"x": x, "i": [size - 1]})["y"] == size - 1
        with pytest.raises(OutOfRangeError, match=f"{size} .* to {size - 1}$"):
            network.run_sync({"x": x, "i": [size]})
