from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute
from trueno.quant.random import random_weights
from trueno.runtime.buffer import pieces_of
from trueno.runtime.executor import executor_of

WIDTH, HIDDEN = 256, 96
FORMATS = ("q4_k", "q4_k", "q8_0")
GLUS = {
    "silu": lambda gate, up: oracles.silu(gate) * up,
    "gelu_tanh": lambda gate, up: oracles.gelu_tanh(gate) * up,
    "gpt_oss": lambda gate, up: (
        np.minimum(gate, 7) * oracles.sigmoid(1.702 * np.minimum(gate, 7)) * (up.clip(-7, 7) + 1)
    ),
}
GPUS = targets.select("vulkan", "vulkan-gpu-tiles", "cuda")


class Mixture:
    def __init__(
        self, rng, tokens, experts=5, k=2, formats=FORMATS, activation="silu", biased=False
    ):
        shapes = [(experts, HIDDEN, WIDTH)] * 2 + [(experts, WIDTH, HIDDEN)]
        # Large enough that gpt-oss's limits bind.
        self.stacks = [random_weights(rng, *x, 0.25) for x in zip(formats, shapes, strict=True)]
        self.biases = [rng.standard_normal(shape[:2]) for shape in shapes] if biased else None
        self.x = rng.standard_normal((tokens, WIDTH), np.float32)
        self.ids = np.argsort(rng.random((tokens, experts)))[:, :k].astype(np.int32)
        self.weights, self.activation = rng.random((tokens, k), np.float32), activation

    def build(self, b, x=None):
        return b.experts(
            b.upload(self.x) if x is None else x,
            b.upload(self.ids, "i32"),
            b.upload(self.weights),
            *map(b.upload, self.stacks),
            activation=self.activation,
            biases=self.biases and [b.upload(bias) for bias in self.biases],
        )

    def expected(self, x=None, rounded=lambda x: x):
        def product(number, values):
            bias = self.biases[number][self.ids] if self.biases else 0
            chosen = oracles.weights(self.stacks[number])[self.ids]
            return np.einsum("tkrc,tkc->tkr", chosen, rounded(values)) + bias

        x = np.repeat(oracles.wide(self.x if x is None else x)[:, None], self.ids.shape[1], 1)
        hidden = GLUS[self.activation](product(0, x), product(1, x))
        return (product(2, hidden) * self.weights[..., None]).sum(1)


def assert_near(result, expected, tolerance):
    assert result.shape == expected.shape
    assert np.abs(result - expected).max() <= tolerance * np.abs(expected).max()


def as_int8(x):
    return oracles.as_int8(x)[0]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (7, 7), (63, 4), (257, 10), (1024, 3)])
def test_route_takes_the_largest_and_breaks_ties_by_id(device, normal, experts, k, normalize):
    logits = np.round(normal(2, 3, experts) * 2) * np.float32([1, 45, -1e4])[:, None] - 3
    logits[0, 0, ::2] = -0.0
    ids, weights = compute(device, lambda b: list(b.route(b.upload(logits), k, normalize)))
    assert np.array_equal(ids, np.argsort(-logits, kind="stable")[..., :k])
    shares = np.take_along_axis(np.exp(oracles.log_softmax(logits)), ids, -1)
    assert_close(weights, shares / shares.sum(-1, keepdims=True) if normalize else shares)


def test_route_chooses_by_bias_and_groups_but_weighs_by_the_scores_alone(device, normal):
    logits, bias = normal(9, 24), normal(24) / 4
    options = {"score": "sigmoid", "groups": 4, "groups_used": 2, "scale": 2.5}

    def build(b):
        return list(b.route(b.upload(logits), 5, bias=b.upload(bias), **options))

    for scores, ids, weights in zip(oracles.sigmoid(logits), *compute(device, build), strict=True):
        ranked = scores + bias
        groups = sorted(range(4), key=lambda g: -np.sort(ranked[6 * g : 6 * g + 6])[-2:].sum())
        allowed = [expert for expert in range(24) if expert // 6 in groups[:2]]
        expected = sorted(allowed, key=lambda expert: -ranked[expert])[:5]
        assert ids.tolist() == expected
        assert_close(weights, 2.5 * scores[expected] / scores[expected].sum())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"groups": 5}, "5 equal groups of 12"),
        ({"groups": 6, "groups_used": 1}, "k is 3, but the groups in use have 2"),
        ({"scale": np.inf}, "finite"),
    ],
)
def test_route_names_a_setting_that_cannot_work(options, cause):
    g = trueno.ComputeGraph()
    with pytest.raises(ValueError, match=cause):
        g.route(g.input("logits", (2, 12)), 3, **options)


def test_a_nan_logit_reaches_the_weights_and_leaves_the_ids_valid(device, normal):
    logits = normal(2, 7)
    logits[1, 4] = -np.nan
    ids, weights = compute(device, lambda b: list(b.route(b.upload(logits), 2)))
    assert ids[1, 0] == 4 and ids[1, 1] in (0, 1, 2, 3, 5, 6)
    assert np.isnan(weights).tolist() == [[False] * 2, [True] * 2]


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("name", [*targets.select("cpu", "native"), *GPUS])
def test_experts_in_exact_mode(name, rng, tokens):
    mixture = Mixture(rng, tokens, activation="gpt_oss", biased=True)
    device = targets.shared_device(name, activations="f32")
    assert_near(compute(device, mixture.build), mixture.expected(), 1e-5)


@pytest.mark.parametrize("activation", GLUS)
def test_each_activation(rng, activation):
    mixture = Mixture(rng, 1, formats=("f32", "f16", "bf16"), activation=activation)
    for name in targets.select("cpu", "native", "vulkan"):
        assert_near(compute(targets.shared_device(name), mixture.build), mixture.expected(), 1e-5)


@pytest.mark.parametrize(("tokens", "most_launches"), [(1, 3), (5, 6), (200, 7)])
@pytest.mark.parametrize("name", GPUS)
def test_experts_take_the_norm_before_and_the_residual_after(name, rng, tokens, most_launches):
    device, mixture = targets.shared_device(name), Mixture(rng, tokens, experts=3)
    gamma = rng.uniform(0.5, 1.5, WIDTH)
    # One expert gets more than a tile of tokens, and one gets none.
    mixture.ids[:, 0], mixture.ids[:, 1] = 2, 2 * (np.arange(tokens) % 3 == 1)

    def build(b):
        x = b.upload(mixture.x)
        return b.add(x, mixture.build(b, b.rms_norm(x, b.upload(gamma))))

    before = device.stats.launches
    result = compute(device, build, fused=True)
    assert device.stats.launches - before <= most_launches
    rounded = as_int8 if targets.meets_int8(device, tokens) else oracles.wide
    expected = mixture.expected(oracles.rms_norm(mixture.x, gamma, 1e-6), rounded) + mixture.x
    # A value that rounds to the other int8 moves one token's results by about this much.
    assert_near(result, expected, 3e-3)
    assert np.median(np.abs(result - expected)) <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("tokens", [1, 5])
def test_stacks_above_the_binding_limit_are_split(gpu_target, rng, tokens):
    mixture = Mixture(rng, tokens, experts=9, k=3, biased=True)
    with targets.open_target(gpu_target, activations="f32") as device:
        driver = executor_of(device).driver
        driver.limits = replace(driver.limits, binding_bytes=60000)
        assert len(pieces_of(device.upload(mixture.stacks[0]))) > 2
        assert_near(compute(device, mixture.build), mixture.expected(), 1e-5)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_expert_out_of_range_is_an_error(rng, gpu_target, tokens, wrong):
    mixture = Mixture(rng, tokens, activation="gpt_oss", biased=True)
    mixture.ids[-1, 1] = wrong
    for name in [*targets.select("cpu", "native"), gpu_target]:
        with pytest.raises(IndexError, match=f"experts: id {wrong} is out of range.* 0 to 4"):
            compute(targets.shared_device(name, activations="f32"), mixture.build)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "mish"}, "unknown activation 'mish'"),
        ({"x": np.zeros((3, 32))}, "x has 32 columns"),
        ({"weights": np.zeros((3, 1))}, "must both have"),
        ({"biases": [np.zeros((5, HIDDEN))] * 3}, "the biases have shapes"),
        ({"stacks": [np.zeros((HIDDEN, WIDTH))] * 3}, r"must be \(experts, rows, columns\)"),
    ],
)
def test_wrong_experts_are_refused_with_the_cause(rng, change, message):
    mixture = Mixture(rng, 3)
    vars(mixture).update(change)
    with pytest.raises(trueno.TruenoError, match=message):
        mixture.build(trueno.GpuCommandBatch(targets.shared_device("cpu")))
