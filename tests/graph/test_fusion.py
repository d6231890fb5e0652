import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute
from trueno.graph.methods.base import graph_of
from trueno.graph.passes import optimize
from trueno.graph.passes.memory import share_memory
from trueno.quant.random import random_weights

WIDTH = 32
wherever_ops_fuse = pytest.mark.parametrize("target", targets.select("native", "vulkan", "cuda"))


def launches(device, build):
    before = device.stats.launches
    result = compute(device, build, fused=True)
    return result, device.stats.launches - before


def random_graph(b, rng, tokens, steps):
    """Values of one shape, so that any op fits, drawn mostly from the newest so that they fuse."""

    def vector():
        return b.upload(rng.uniform(0.5, 1.5, WIDTH))

    def linear(x):
        return b.mul_mat(x, b.upload(random_weights(rng, "q8_0", (WIDTH, WIDTH), WIDTH**-0.5)))

    def pick():
        return values[-min(len(values), rng.geometric(0.5))]

    makers = [
        lambda: linear(pick()),
        lambda: b.add(linear(pick()), vector()),
        lambda: b.add(pick(), linear(pick())),
        lambda: b.swiglu(linear(x := pick()), linear(x)),
        lambda: b.mul(b.silu(pick()), pick()),
        lambda: b.rms_norm(pick(), vector()),
        lambda: b.add(pick(), pick()),
        lambda: b.sub(b.tanh(pick()), vector()),
        lambda: b.scale(pick(), 0.7),
        lambda: b.reshape(pick(), (tokens, WIDTH)),
    ]
    values = [b.upload(rng.standard_normal((tokens, WIDTH))) for _ in range(2)]
    for _ in range(steps):
        values.append(makers[rng.integers(len(makers))]())
    return [values[-1], *(value for value in values[2:-1] if rng.random() < 0.25)]


def assert_fusion_agrees(device, seed, tokens):
    def build(b):
        return random_graph(b, np.random.default_rng(seed), tokens, 8)

    for fused, plain in zip(
        compute(device, build, fused=True), compute(device, build), strict=True
    ):
        assert_close(fused, plain, 1e-4)


@wherever_ops_fuse
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), tokens=st.sampled_from([1, 9]))
def test_fused_and_unfused_graphs_agree(target, seed, tokens):
    assert_fusion_agrees(targets.shared_device(target, activations="f32"), seed, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
@wherever_ops_fuse
def test_fused_and_unfused_graphs_agree_on_many_more(target, seed):
    assert_fusion_agrees(targets.shared_device(target, activations="f32"), seed, 1 + seed % 2 * 8)


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32))
def test_fusion_keeps_every_value_ahead_of_its_readers(seed):
    batch = trueno.GpuCommandBatch(targets.shared_device("cpu"))
    outputs = random_graph(batch, np.random.default_rng(seed), 2, 20)
    named = {str(number): int(output) for number, output in enumerate(outputs)}
    steps, outputs, _ = optimize(graph_of(batch).nodes, named, lambda node: True, lambda op: True)
    ready = {node.index for node in steps if node.is_leaf}
    for node in steps:
        assert ready >= set(node.reads)
        ready |= set(node.fused.results) if node.fused else {node.index}
    assert ready >= set(outputs.values())


@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_a_feed_forward_block_fuses_around_its_products(device, rng, normal, tokens):
    x, gamma, biases = normal(tokens, 256), normal(256), (normal(512), normal(512), normal(256))
    shapes = {"q4_k": (512, 256), "q5_0": (512, 256), "q6_k": (256, 512)}
    weights = [random_weights(rng, dtype, shape, 0.05) for dtype, shape in shapes.items()]

    def build(b):
        def linear(x, i):
            return b.add(b.mul_mat(x, b.upload(weights[i])), b.upload(biases[i]))

        residual = b.upload(x)
        h = b.rms_norm(residual, b.upload(gamma))
        return b.add(linear(b.mul(b.silu(linear(h, 0)), linear(h, 1)), 2), residual)

    def linear(x, i):
        x = oracles.as_int8(x)[0] if targets.meets_int8(device, tokens) else x
        return x @ oracles.weights(weights[i]).T + biases[i]

    h = oracles.rms_norm(x, gamma, 1e-6)
    result, count = launches(device, build)
    # A value that rounds to the other int8 moves a result by about 2e-3.
    assert_close(result, x + linear(oracles.silu(linear(h, 0)) * linear(h, 1), 2), 1e-2)
    if device.info.backend != "cpu":
        assert count <= {1: 2, 4: 4, 20: 5}[tokens]


def test_an_activation_is_quantized_once_for_all_its_readers(gpu, rng, normal):
    def build(b):
        x = b.upload(normal(20, 256))
        return [b.mul_mat(x, b.upload(random_weights(rng, "q4_k", (8, 256)))) for _ in range(5)]

    before = gpu.stats.launches
    compute(gpu, build)
    assert gpu.stats.launches - before == 5 + targets.meets_int8(gpu, 20)


def test_a_long_chain_with_many_operands_is_cut_to_fit(gpu, normal):
    terms = normal(30, 8)

    def build(b):
        total = b.upload(terms[0])
        for term in terms[1:]:
            total = b.add(total, b.upload(term))
        return total

    result, count = launches(gpu, build)
    assert_close(result, oracles.wide(terms).sum(0))
    assert count == 5


def test_fusion_can_be_switched_off(gpu_target, normal):
    device = targets.shared_device(gpu_target, fuse=False)
    assert launches(device, lambda b: b.relu(b.tanh(b.upload(normal(8)))))[1] == 2


def test_a_write_to_a_cache_is_kept_without_being_an_output(device, normal):
    cache, (first, second) = trueno.KvCache(device, 16, kv_heads=1, head_dim=8), normal(2, 1, 8)

    def build(b):
        zero = b.upload(np.zeros((1, 8)))
        b.attention(zero, zero, b.upload(first), cache=cache.at(b.upload([0], "i32")))
        return b.attention(zero, zero, b.upload(second), cache=cache.at(b.upload([1], "i32")))

    assert_close(launches(device, build)[0], (first + second) / 2, 1e-3)


@given(st.lists(st.sets(st.integers(0, 12), max_size=4), max_size=20))
def test_values_that_share_memory_are_never_alive_together(steps):
    groups = share_memory(steps, size=lambda value: value, kept=[0])
    assert sorted(sum(groups, [])) == sorted({0}.union(*steps))  # noqa: RUF017
    assert [0] in groups
    for group in groups[1:]:
        uses = [[number for number, step in enumerate(steps) if value in step] for value in group]
        assert all(a[-1] < b[0] for a, b in itertools.pairwise(uses))


@pytest.mark.parametrize("shape", [(3, 64), (2, 1027)])
@wherever_ops_fuse
def test_a_norm_takes_the_maps_after_it(device, normal, shape):
    x, gamma, gate, scale = normal(*shape), normal(shape[1]), normal(*shape), normal(1)

    def build(b):
        h = b.upload(x)
        return (h + b.rms_norm(h, b.upload(gamma), 1e-5) * b.upload(gate)) * b.upload(scale) - 2

    result, count = launches(device, build)
    assert_close(result, (x + oracles.rms_norm(x, gamma, 1e-5) * gate) * scale - 2)
    assert count == 1


@wherever_ops_fuse
def test_attention_keeps_the_maps_after_a_head_s_norm(device, normal):
    x, gamma, shift = normal(3, 64), normal(32), normal(6, 32)

    def build(b):
        h, cache = b.upload(x), trueno.KvCache(device, 16, kv_heads=2, head_dim=32, dtype="f32")
        q = b.rms_norm(h.reshape(6, 32), b.upload(gamma)) + b.upload(shift)
        return b.attention(q.reshape(3, 64), h, h, 2, cache=cache.at(b.upload([0, 1, 2], "i32")))

    assert_close(compute(device, build, fused=True), compute(device, build))
