"""What an exporter spells out runs as the fused op, and what only looks like it does not."""

import numpy as np
import pytest

from tests.onnx.support import checked, launched, model
from tests.support import targets

NUMBERS = {"one": 1, "two": 2, "half": 0.5, "eps": 1e-3, "root": 2**0.5, "zero": 0, "low": -1e30}


def run(device, normal, nodes, inputs, rank=3, opset=17, **constants):
    """The labels of the launches, once the result has matched ONNX Runtime's."""
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    numbers = {name: np.float32(x) for name, x in NUMBERS.items()}
    sizes = ",".join("?" * rank)
    made = model(f"({declared}) => (float[{sizes}] y) {{ {nodes} }}", opset, **numbers, **constants)
    return launched(checked(made, device, {name: normal(*shape) for name, shape in inputs.items()}))


CENTERED = "m = ReduceMean <axes = [{axis}]> (x) d = Sub(x, m) s = Pow(d, two)"
SPREAD = "v = ReduceMean <axes = [{axis}]> (s) e = Add(v, eps) r = Sqrt(e)"


@pytest.mark.parametrize(
    ("nodes", "axis", "expected"),
    [
        (f"{CENTERED} {SPREAD} n = Div(d, r) p = Mul(n, g) y = Add(p, b)", -1, ["layer_norm"]),
        (f"{CENTERED} {SPREAD} n = Div(d, r) p = Mul(g, n) y = Add(b, p)", 2, ["layer_norm"]),
        (f"s = Mul(x, x) {SPREAD} i = Reciprocal(r) n = Mul(x, i) y = Mul(g, n)", -1, ["rms_norm"]),
        (f"{CENTERED} {SPREAD} n = Div(d, r) p = Add(n, b) y = Mul(p, g)", -1, None),
        (f"{CENTERED} {SPREAD} n = Div(d, r) p = Mul(n, g) y = Add(p, b)", 1, None),
        (f"{CENTERED} {SPREAD} n = Div(x, r) p = Mul(n, g) y = Add(p, b)", -1, None),
    ],
)
def test_norms(host, normal, nodes, axis, expected):
    found = run(host, normal, nodes.format(axis=axis), {"x": (2, 8, 8)}, g=normal(8), b=normal(8))
    assert found == expected if expected else len(found) > 1


@pytest.mark.parametrize(
    ("divisor", "product", "is_gelu"),
    [
        ("root", "p = Mul(x, a) y = Mul(p, half)", True),
        ("root", "p = Mul(half, a) y = Mul(x, p)", True),
        ("root", "p = Div(x, two) y = Mul(a, p)", True),
        ("two", "p = Mul(x, a) y = Mul(p, half)", False),
        ("root", "p = Mul(d, a) y = Mul(p, half)", False),
    ],
)
def test_gelu(host, normal, divisor, product, is_gelu):
    nodes = f"d = Div(x, {divisor}) e = Erf(d) a = Add(e, one) {product}"
    assert (run(host, normal, nodes, {"x": (2, 3, 8)}) == ["gelu"]) == is_gelu


HEADS = """
    q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)
    qh = Transpose <perm = [0, 2, 1, 3]> (q4) kt = Transpose <perm = [0, 2, 3, 1]> (k4)
    vh = Transpose <perm = [0, 2, 1, 3]> (v4)
    {weights}
    oh = MatMul(w, vh) o4 = Transpose <perm = [0, 2, 1, 3]> (oh) y = Reshape(o4, joined)
"""


@pytest.mark.parametrize(
    ("weights", "is_attention"),
    [
        ("s = MatMul(qh, kt) d = Div(s, two) m = Add(d, mask) w = Softmax(m)", True),
        (
            "a = Mul(qh, half) b = Mul(kt, half) s = MatMul(a, b) m = Add(mask, s) p = Softmax(m) "
            "n = IsNaN(p) w = Where(n, zero, p)",
            True,
        ),
        ("s = MatMul(qh, kt) c = Less(mask, zero) m = Where(c, low, s) w = Softmax(m)", True),
        ("s = MatMul(qh, kt) c = Less(mask, zero) m = Where(c, s, one) w = Softmax(m)", False),
        ("s = MatMul(qh, kt) w = Softmax <axis = 2> (s)", False),
        ("s = MatMul(qh, kt) m = Add(s, mask) d = Mul(m, half) w = Softmax(d)", False),
    ],
)
def test_attention(wgpu, normal, weights, is_attention):
    inputs = {"q": (2, 5, 64), "k": (2, 9, 64), "v": (2, 9, 64), "mask": (2, 1, 1, 9)}
    shapes = {"split": [0, 0, 2, 32], "joined": [0, 0, 64]}
    found = run(wgpu, normal, HEADS.format(weights=weights), inputs, **shapes)
    assert ("attention" in found) == is_attention
    assert not (is_attention and "transpose" in " ".join(found))


def test_a_row_that_is_wholly_masked_attends_evenly(gpu_target, normal):
    """As Hugging Face's masks do for a sequence of nothing but padding."""
    weights = "s = MatMul(qh, kt) m = Add(s, mask) w = Softmax(m)"
    mask = np.where([[[[0, 0, 1]]], [[[1, 1, 1]]]], np.finfo(np.float32).min, np.float32(0))
    inputs = dict.fromkeys("qkv", (2, 3, 64))
    shapes = {"split": [0, 0, 2, 32], "joined": [0, 0, 64]}
    gpu = targets.shared_device(gpu_target, activations="f32")
    assert "attention" in run(
        gpu, normal, HEADS.format(weights=weights), inputs, **shapes, mask=mask
    )


@pytest.mark.parametrize(
    ("last", "launches"), [("Relu(n)", ["conv + add + relu"]), ("Add(n, c)", None)]
)
def test_a_batch_norm_folds_into_the_convolution_unless_that_has_other_readers(
    wgpu, normal, last, launches
):
    nodes = f"c = Conv(x, w, bias) n = BatchNormalization(c, g, b, mean, var) y = {last}"
    vectors = {name: abs(normal(4)) for name in ("bias", "g", "b", "mean", "var")}
    found = run(wgpu, normal, nodes, {"x": (2, 3, 9)}, w=normal(4, 3, 3), **vectors)
    assert found == launches if launches else "mul" in " ".join(found)
