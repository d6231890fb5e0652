"""A small file that asks for endless work is refused quickly, and honest large work is not."""

import time

import numpy as np
import onnx
import pytest

import trueno
from tests.onnx.support import model
from trueno.core.errors import InvalidValueError, OutOfMemoryError, UnsupportedError
from trueno.onnx import budget

TOO_MANY_STEPS = UnsupportedError, "more than 1,000,000 steps"


def nested_loops(turns, condition='""'):
    return model(
        f"""(float x) => (float y) {{ y = Loop(turns, {condition}, x) <body = outer
            (int64 i, bool c, float v) => (bool d, float w) {{
            d = Identity(c)
            w = Loop(turns, {condition}, v) <body = inner
                (int64 j, bool e, float p) => (bool f, float q) {{
                f = Identity(e)
                q = Identity(p)
            }}>
        }}> }}""",
        turns=turns,
        yes=True,
    )


def doubling_functions(count):
    made = model(f"(float x) => (float y) {{ y = local.f{count}(x) }}")
    head = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    bodies = ["y = Neg(x)", *(f"t = local.f{n}(x) y = local.f{n}(t)" for n in range(count))]
    made.functions.extend(
        onnx.parser.parse_function(f"{head} f{n} (x) => (y) {{ {body} }}")
        for n, body in enumerate(bodies)
    )
    return made


def on_constant(shape, nodes):
    text = f"(float x) => (float y) {{ c = ConstantOfShape(shape) {nodes} y = Add(x, s) }}"
    return model(text, shape=shape)


HOSTILE = {
    "nested loops": (lambda: nested_loops(10_000), *TOO_MANY_STEPS),
    "nested loops with a condition": (lambda: nested_loops(1000, "yes"), *TOO_MANY_STEPS),
    "functions that double": (lambda: doubling_functions(30), *TOO_MANY_STEPS),
    "a split": (
        lambda: on_constant([10**9], "s = Split <num_outputs = 1000000000> (c)"),
        *(InvalidValueError, "num_outputs is 1,000,000,000"),
    ),
    "a split into a sequence": (
        lambda: on_constant(
            [10**9], "q = SplitToSequence(c) s = ConcatFromSequence <axis = 0> (q)"
        ),
        *TOO_MANY_STEPS,
    ),
    "a huge constant": (
        lambda: on_constant([10**6, 10**6], "s = ReduceSum(c)"),
        *(OutOfMemoryError, "ConstantOfShape .* 1,000,000,000,000 values"),
    ),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_endless_work_is_refused_quickly(host, name):
    make, error, message = HOSTILE[name]
    started = time.process_time()
    with pytest.raises(error, match=message):
        trueno.onnx.load(make(), host).run_sync({"x": 1})
    assert time.process_time() - started < 20


def test_many_passes_over_a_large_constant_share_the_budget(host, monkeypatch):
    monkeypatch.setattr(budget, "_HOST_VALUES", 10_000)

    def run(kind):
        nodes = " ".join(f"c{n + 1} = {kind}(c{n})" for n in range(20))
        made = on_constant([1000], f"c0 = Identity(c) {nodes} s = ReduceSum <keepdims = 0> (c20)")
        return trueno.onnx.load(made, host).run_sync({"x": 1})["y"]

    assert run("Transpose") == 1
    with pytest.raises(UnsupportedError, match="values from its constants"):
        run("Neg")


def test_each_walk_has_its_own_budget(host, monkeypatch):
    monkeypatch.setattr(budget, "MOST_STEPS", 2000)
    assert trueno.onnx.load(nested_loops(10), host).run_sync({"x": 3})["y"] == 3
    assert trueno.onnx.load(doubling_functions(5), host).run_sync({"x": 3})["y"] == 3
    network = trueno.onnx.load(model("(float[n] x) => (float[n] y) { y = Mish(x) }"), host)
    for size in range(1, 60):
        assert not network.run_sync({"x": np.zeros(size)})["y"].any()
