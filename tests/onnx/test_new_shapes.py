"""A network is walked once with symbols for its sizes, and gives what a walk for each would."""

import numpy as np
import pytest

import trueno
from tests.onnx.node_cases import as_array, node_cases, pinned, verdict
from tests.onnx.real import oracle
from tests.onnx.support import assert_matches, model
from tests.support import targets
from trueno.core.errors import InvalidValueError
from trueno.core.symbols import Formulas, filler
from trueno.onnx.network import programs_of

HEAD = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one) rows = Unsqueeze(n, zeros)"
#: Whether one walk serves most shapes, and the nodes from x, of (n, m), to y.
NETWORKS = {
    "a slice that ends": (True, "y = Slice(x, ones, fives, zeros)"),
    "a table's first rows": (True, "t = Slice(table, zeros, rows) y = Add(x, t)"),
    "the last row": (True, "y = Gather(x, minus_one)"),
    "a causal mask": (
        True,
        """r = Range(zero, n, one) c = Range(one, m, one) d = Unsqueeze(r, ones)
        b = Less(d, c) y = Cast <to = 1> (b)""",
    ),
    "filled and joined": (
        True,
        "z = ConstantOfShape(s) j = Concat <axis = 0> (z, x) y = Reshape(j, minus_ones)",
    ),
    "sizes as values": (
        True,
        "i = Cast <to = 7> (x) d = Sub(m, n) q = Div(d, two) a = Add(i, q) y = Cast <to = 1> (a)",
    ),
    "a size as a float": (False, "f = Cast <to = 1> (n) y = Div(x, f)"),
    "a branch on sizes": (
        True,
        """c = Greater(n, m) y = If(c) <then_branch = a () => (float[?,?] p) { p = Neg(x) },
        else_branch = b () => (float[?,?] q) { q = Transpose(x) }>""",
    ),
    "a padding that wraps": (False, 'y = Pad <mode = "wrap"> (x, pads)'),
    "a size from the data": (False, "z = NonZero(x) y = Cast <to = 1> (z)"),
}


@pytest.fixture(params=targets.select("cpu", "native"))
def host(request):
    """The native CPU also lowers with symbols."""
    return targets.shared_device(request.param)


@pytest.mark.parametrize("name", NETWORKS)
def test_random_shapes_give_what_onnx_runtime_gives(host, rng, normal, name):
    is_general, nodes = NETWORKS[name]
    made = model(
        f"(float[n,m] x) => (float[] y) {{ {HEAD} {nodes} }}",
        zero=0,
        one=1,
        two=2,
        minus_one=-1,
        pads=[1, 0, 0, 1],
        zeros=[0],
        ones=[1],
        fives=[5],
        minus_ones=[-1],
        table=normal(12, 1),
    )
    network, expected = trueno.onnx.load(made, host), oracle(made)
    for shape in rng.integers(1, 13, (60, 2)):
        inputs = {"x": 9 * normal(*shape)}
        assert_matches(network.run_sync(inputs), expected(inputs))
    assert programs_of(network).walks <= 15 or not is_general


def test_shapes_that_disagree_are_refused_also_after_a_template(host, normal):
    network = trueno.onnx.load(
        model("(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }"), host
    )
    for size in (3, 4, 5, 6):
        network.run_sync({"a": normal(size), "b": normal(size)})
    assert programs_of(network).walks == 2
    with pytest.raises(InvalidValueError, match="Add node"):
        network.run_sync({"a": normal(7), "b": normal(8)})
    assert network.run_sync({"a": np.ones(7), "b": [2]})["y"].tolist() == [3] * 7


@pytest.mark.slow
def test_onnxs_own_cases_pass_with_every_size_as_a_symbol(host):
    _, passing = pinned()
    templates = 0
    cases = [case for case in node_cases() if case.name in passing][::5]
    for case in cases:
        (inputs, outputs), network = case.data_sets[0], trueno.onnx.load(case.model, host)
        given = {
            x.name: as_array(data) for x, data in zip(case.model.graph.input, inputs, strict=True)
        }
        programs = programs_of(network)
        programs._first_shapes.update((name, (-1,) * x.ndim) for name, x in given.items())
        for found, expected in zip(network.run_sync(given).values(), outputs, strict=True):
            assert verdict(found, as_array(expected), case)[0] == "passed", case.name
        templates += len(programs._templates)
    assert templates > 0.6 * len(cases)


def test_whatever_takes_a_symbols_value_makes_it_a_condition():
    for use in (range, float, np.zeros, lambda n: [0] * n, lambda n: 1 / n, lambda n: n * 0.5):
        formulas = Formulas([6])
        use(formulas.free[0])
        assert formulas.evaluate([6]) and formulas.evaluate([7]) is None
    formulas = Formulas([6, 3])
    a, b = formulas.free
    fill = filler({"sizes": (min(a, 10) * 2, np.array([a // b]))})
    assert fill(formulas.evaluate([9, 2])) == {"sizes": (18, [4])}
    assert formulas.evaluate([11, 2]) is formulas.evaluate([9, 0]) is None
