"""What the passes save, in launches, and that they keep the result."""

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close
from trueno.runtime.program import plan_of


def compiled(device, function, x, **options):
    g = trueno.ComputeGraph()
    g.output("y", function(g.input("x", x.shape), g))
    program = device.compile(g, **options)
    return program.run_sync({"x": x}).outputs["y"], program


ONE_LAUNCH = {
    "views": lambda x: x.T[::2, 3:].reshape(-1, 2)[::-1] + 1,
    "a value that is read twice": lambda x: (y := np.tanh(x * 2)) * y - y,
    "a smaller operand": lambda x: x / np.sqrt(abs(x[0]) + 1),
    "maps into a reduction": lambda x: (np.exp(x) * x[:, :1]).sum(0),
    "other dtypes": lambda x: np.where(x > 0, x.astype(np.int32), 3).max(1),
    "a repeated expression": lambda x: np.exp(x)[1:] + np.exp(x)[1:] * 2,
    "several axes": lambda x: x.reshape(7, 3, 8).mean((0, 2), keepdims=True),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_a_chain_is_one_launch(gpu, normal, name):
    x = normal(7, 24)
    found, program = compiled(gpu, lambda x, g: ONE_LAUNCH[name](x), x)
    assert_close(found, ONE_LAUNCH[name](oracles.wide(x)))
    assert program.n_launches == 1


def test_what_is_constant_is_computed_once_and_what_repeats_runs_once(gpu, normal):
    x, table = normal(3, 8), normal(5, 8)

    def function(x, g):
        return x.softmax() * np.exp(g.constant(table)).sum(0) + x.softmax()

    found, program = compiled(gpu, function, x)
    assert_close(found, np.exp(oracles.log_softmax(x)) * (np.exp(table).sum(0) + 1))
    assert [launch.label for launch in plan_of(program).launches] == ["softmax", "mul + add"]


def test_a_stencil_of_a_stencil_is_not_computed_again_for_each_neighbour(gpu, normal):
    def function(x, g=None):
        for _ in range(6):
            x = np.tanh(x[1:] - x[:-1])
        return x

    x = normal(65)
    found, program = compiled(gpu, function, x)
    assert_close(found, function(oracles.wide(x)))
    assert program.n_launches == 6


def test_a_broadcast_that_fuses_takes_no_memory(gpu, normal):
    x, before = normal(300, 8), gpu.stats.bytes_in_use
    found, program = compiled(gpu, lambda x, g: abs(x[:, None] - x).max((1, 2)), x)
    assert_close(found, abs(x[:, None] - x).max((1, 2)))
    assert (program.n_launches, gpu.stats.bytes_in_use - before < 2 * x.nbytes) == (1, True)


def test_a_sort_keeps_only_what_is_read(gpu, normal):
    x = normal(2, 3000)
    found, program = compiled(gpu, lambda x, g: np.argsort(x)[:, 1:-2995] + np.sort(x)[:, :4], x)
    assert_close(found, np.argsort(x)[:, 1:5] + np.sort(x)[:, :4])
    stored = [launch.buffers["out"].size for launch in plan_of(program).launches]
    assert max(stored) < x.size / 6


@pytest.mark.parametrize("kept", [700, 300])
@pytest.mark.parametrize("name", targets.select("native", "vulkan"))
def test_a_sort_whose_indices_are_not_read_is_still_stable(name, rng, kept):
    x = rng.choice(np.float32([0.0, -0.0, np.nan, -np.inf, 1, -2, 0.0, -0.0]), (3, 700))
    found, _ = compiled(targets.shared_device(name), lambda x, g: np.sort(x)[:, :kept], x)
    expected = np.sort(x, stable=True)[:, :kept]
    np.testing.assert_array_equal(found, expected)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


def test_a_product_of_two_long_vectors_is_shared_out(normal):
    x = normal(2, 100_000)
    found, program = compiled(targets.shared_device("native"), lambda x, g: x[0] @ x[1], x)
    assert_close(found, oracles.wide(x[0]) @ x[1])
    assert plan_of(program).launches[0].grid >= 16


@pytest.mark.parametrize("kept", [np.s_[::-1], np.s_[4::-2], np.s_[-2:-6:-1]])
def test_a_sort_that_is_read_backwards_keeps_all_that_is_read(normal, kept):
    x = normal(2, 9)
    found, _ = compiled(targets.shared_device("native"), lambda x, g: np.sort(x)[:, kept], x)
    assert np.array_equal(found, np.sort(x)[:, kept])


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 1, 1), (3, 1), (1, 3, 5), (5,), ()])
@pytest.mark.parametrize("name", targets.select("native", "vulkan"))
def test_a_term_after_a_product_broadcasts_as_in_numpy(name, normal, shape):
    x, w, term = normal(2, 3, 8), normal(8, 5), np.array(normal(1, *shape)[0])
    device = targets.shared_device(name, activations="f32")
    found, _ = compiled(device, lambda x, g: np.tanh(x @ w) * term, x)
    assert_close(found, np.tanh(oracles.wide(x) @ w) * term)


def test_ops_that_differ_in_the_sign_of_a_zero_are_not_merged():
    def function(x, g):
        return np.stack([x.scale(0.0), x.scale(-0.0), x * 0.0, x * -0.0])

    found, _ = compiled(targets.shared_device("native"), function, np.ones(1))
    assert np.signbit(found).ravel().tolist() == [False, True, False, True]


def test_another_size_or_scalar_compiles_nothing(gpu, normal):
    compiled(gpu, lambda x, g: (x * 3 + x[0])[:, 4:], normal(5, 12))
    before = gpu.stats.compilations
    compiled(gpu, lambda x, g: (x * 7 + x[0])[:, 8:], normal(99, 64))
    assert gpu.stats.compilations == before


def test_a_dispatcher_with_few_kernels_gets_the_ops_that_others_are_made_of(device, normal):
    class Few(device.dispatcher_type):
        def supports(self, node):
            return node.op.value not in ("softmax", "layer_norm", "matmul") and super().supports(
                node
            )

    x, gamma = normal(5, 5), normal(5)

    def function(x, g):
        return (x.layer_norm(g.constant(gamma), g.constant(gamma)) @ x).softmax()

    found, program = compiled(device, function, x, dispatcher=Few)
    assert_close(found, np.exp(oracles.log_softmax(oracles.layer_norm(x, gamma, gamma, 1e-5) @ x)))
    assert not any(name in program.draw() for name in ("softmax", "layer_norm", "matmul"))


def test_declining_an_op_that_is_made_of_no_others_is_an_error(device, normal):
    class Nothing(device.dispatcher_type):
        def supports(self, node):
            return False

    with pytest.raises(NotImplementedError, match="cannot run EXP"):
        compiled(device, lambda x, g: np.exp(x), normal(2), dispatcher=Nothing)
