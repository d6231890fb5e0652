"""Recurrent layers, against the recurrence over whole sequences in float64."""

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute


@pytest.fixture(params=targets.select("cpu", "native", "vulkan", "vulkan-gpu-tiles", "cuda"))
def target(request):
    """OpenGL would compile the same kernels again, so only one test runs on it."""
    return request.param


def convolved(x, weight):
    pairs = zip(x.T.astype(float), weight[:, ::-1], strict=True)
    return np.transpose([np.convolve(*both)[: len(x)] for both in pairs])


class Layer:
    """A state, its layer's weights, and three sequences of random inputs."""

    def __init__(self, device, rng, key_heads=2, memory=(4, 16, 12), taps=4, tokens=60):
        self.device, self.key_heads, self.memory = device, key_heads, memory
        heads, key_dim, value_dim = memory
        channels = 2 * key_heads * key_dim + heads * value_dim
        self.state = trueno.RecurrentState(device, 4, conv=(taps - 1, channels), memory=memory)
        self.slots = [2, 0, 3]
        self.weights = [
            rng.standard_normal((channels, taps), np.float32),
            rng.standard_normal(heads, np.float32) - 2,
            -np.geomspace(0.02, 20, heads, dtype=np.float32),
        ]
        self.inputs = [
            [rng.standard_normal((tokens, n), np.float32) * 2 for n in (channels, heads, heads)]
            for _ in self.slots
        ]

    def expected(self, sequence):
        (x, a, b), (conv, a_bias, a_scale) = self.inputs[sequence], self.weights
        (heads, key_dim, value_dim), x = self.memory, x.astype(float)
        mixed = convolved(x, conv)
        mixed *= (1 + np.tanh(mixed / 2)) / 2
        q, k, v = np.split(mixed, np.array([1, 2]) * self.key_heads * key_dim, 1)
        q, k = (y.reshape(len(x), -1, key_dim) for y in (q, k))
        q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        decay = (1 + np.exp(a.astype(float) + a_bias)) ** a_scale
        gate, out = 1 / (1 + np.exp(-b.astype(float))), np.zeros((len(x), heads, value_dim))
        for head in range(heads):
            state = np.zeros((key_dim, value_dim))
            for t, value in enumerate(v.reshape(out.shape)[:, head]):
                key, beta = k[t, head % self.key_heads], gate[t, head]
                forget = decay[t, head] * (np.eye(key_dim) - beta * np.outer(key, key))
                state = forget @ state + beta * np.outer(key, value)
                out[t, head] = q[t, head % self.key_heads] @ state / np.sqrt(key_dim)
        return out.reshape(len(x), -1)

    def run(self, rows, *places):
        def build(b):
            view = self.state.at(*(b.upload(x, "i32") for x in places))
            return self.apply(b, view, *map(b.upload, (*rows, *self.weights)))

        return compute(self.device, build, fused=True)

    def apply(self, batch, view, *tensors):
        return batch.gated_delta(*tensors, key_heads=self.key_heads, state=view)

    def check(self, *runs, padding=0, form="starts"):
        """One step of runs (sequence, start, stop). Padding names a slot that is in use."""
        pad = [(0, padding), (0, 0)]
        rows = [
            np.pad(np.concatenate([self.inputs[s][i][a:b] for s, a, b in runs]), pad, "edge")
            for i in range(3)
        ]
        positions = [*(p for _, a, b in runs for p in range(a, b)), *[-1] * padding]
        slots = [self.slots[sequence] for sequence, _, _ in runs]
        places = {
            "starts": (slots, np.cumsum([0, *(b - a for _, a, b in runs)])),
            "one": (slots,),
            "rows": ([*slots, *[0] * padding],),
            "default": (),
        }[form]
        expected = np.concatenate([self.expected(s)[a:b] for s, a, b in runs])
        assert_close(self.run(rows, positions, *places), np.pad(expected, pad))


class Mamba(Layer):
    def __init__(self, device, rng, *sizes):
        super().__init__(device, rng, *sizes)
        channels, heads = len(self.weights[0]), self.memory[0]
        self.weights[0] /= 4
        self.weights += [rng.standard_normal(size, np.float32) / 2 for size in (channels, heads)]

    def expected(self, sequence):
        """As attention, in which a key fades by the steps that have passed since."""
        (x, dt, _), (conv, dt_bias, a, conv_bias, d) = self.inputs[sequence], self.weights
        (heads, state_size, head_dim), groups = self.memory, self.key_heads
        mixed = oracles.silu(convolved(x, conv) + conv_bias)
        v, both = np.split(mixed, [heads * head_dim], 1)
        v, both = v.reshape(len(x), heads, -1), both.reshape(len(x), 2, groups, state_size)
        steps, out = np.log1p(np.exp(dt.astype(float) + dt_bias)), v * d[:, None]
        for head in range(heads):
            keys, queries = both[:, :, head * groups // heads].swapaxes(0, 1)
            elapsed = np.cumsum(steps[:, head])
            fading = np.tril(np.exp(a[head] * np.abs(elapsed[:, None] - elapsed)))
            out[:, head] += (queries @ keys.T * fading * steps[:, head]) @ v[:, head]
        return out.reshape(len(x), -1)

    def apply(self, batch, view, x, dt, _, conv, dt_bias, a, conv_bias, d):
        return batch.mamba2(
            x, dt, conv, conv_bias, dt_bias, a, d, groups=self.key_heads, state=view
        )


class Convolution(Layer):
    def __init__(self, device, rng, *sizes):
        super().__init__(device, rng, *sizes)
        channels, taps = self.weights[0].shape
        self.state = trueno.RecurrentState(device, 4, conv=(taps - 1, channels))

    def expected(self, sequence):
        return convolved(self.inputs[sequence][0], self.weights[0])

    def apply(self, batch, view, x, a, b, conv, *others):
        return batch.causal_conv(x, conv, state=view)


@pytest.mark.parametrize(
    ("kind", "key_heads", "memory", "taps"),
    [
        (Layer, 2, (4, 16, 12), 4),
        (Layer, 1, (3, 40, 36), 2),
        (Mamba, 2, (4, 16, 12), 4),
        (Convolution, 1, (3, 40, 36), 7),
        pytest.param(Layer, 1, (2, 128, 128), 4, marks=pytest.mark.slow),
        pytest.param(Layer, 1, (2, 256, 40), 8, marks=pytest.mark.slow),
        pytest.param(Layer, 3, (3, 44, 4), 3, marks=pytest.mark.slow),
        pytest.param(Mamba, 1, (3, 128, 64), 4, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_chunks_and_single_tokens_continue_each_sequence(
    device, rng, kind, key_heads, memory, taps
):
    layer = kind(device, rng, key_heads, memory, taps)
    layer.check((0, 0, 1), form="one")
    layer.check((1, 0, 19), form="default", padding=13)
    layer.check((2, 0, 35), (1, 19, 19), (0, 1, 3), padding=2)
    layer.check((0, 3, 4), (2, 35, 36), (1, 19, 20), form="rows", padding=1)
    layer.check((1, 20, 21), (0, 4, 60), (2, 36, 44))
    layer.check((2, 44, 45), (1, 21, 22), form="rows")


def test_a_state_that_is_read_from_one_slot_into_another_stays_as_it_was(device, rng):
    layer = Layer(device, rng)
    inputs, expected = layer.inputs[0], layer.expected(0)

    def check(spans, slots, *starts):
        rows = np.concatenate([np.arange(*span) for span in spans])
        found = layer.run([x[rows] for x in inputs], rows, slots, *starts)
        assert_close(found, expected[rows])

    check([(0, 5)], [[3, 2]])
    check([(5, 7), (5, 25)], [[2, 0], [2, 1]], [0, 2, 22])
    check([(5, 6), (7, 8), (25, 26)], [[2, 3], [0, 0], [1, 1]])
    check([(6, 9), (5, 9)], [[3, 3], [2, 2]], [0, 3, 7])


def test_position_0_forgets_whatever_the_slot_held(device, rng):
    layer = Layer(device, rng)
    with np.errstate(invalid="ignore"):
        layer.run([x[:2] * np.nan for x in layer.inputs[0]], [0, 0], [0, 2])
    layer.check((0, 0, 1), form="one")
    layer.check((1, 0, 2), (0, 1, 9))
    layer.check((1, 2, 3), form="one")


@pytest.mark.parametrize("target", targets.select(*targets.TARGETS))
def test_extreme_gates_and_empty_keys_stay_finite(device, rng):
    layer = Layer(device, rng)
    x, a, b = layer.inputs[0]
    x[:6], a[10:14, 0], b[20:24, 1], x[30] = 0, [-100, 100, 45, -45], [-100, 100, 45, -45], -20
    layer.check((0, 0, 60), form="one")


def test_a_step_is_two_launches(gpu, rng):
    layer, before = Layer(gpu, rng), gpu.stats.launches
    layer.check((0, 0, 50), (1, 0, 1))
    layer.check((0, 50, 51), (1, 1, 2), form="rows")
    assert gpu.stats.launches - before == 4


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([[0, 1], [4]], "slot 4 is out of range"),
        ([[1, 2], [[5, 0]]], "slot 5 is out of range"),
        ([[1, 2], [[0, 6]]], "slot 6 is out of range"),
        ([[0, 0], [1, -1]], "slot -1 is out of range"),
        ([[0, 2]], "must be consecutive, then -1, but one is 2"),
        ([[-1, 5]], "must be consecutive, then -1, but one is"),
        ([[0, -3], [0, 1]], "but one is -3"),
        ([[0, 0], [0, 1], [0, 1, 3]], "starts must rise .* one is 3"),
    ],
)
def test_a_wrong_place_is_an_error(device, rng, places, message):
    layer = Layer(device, rng)
    with pytest.raises(trueno.TruenoError, match=f"gated_delta: .*{message}"):
        layer.run([x[:2] for x in layer.inputs[0]], *places)


def test_shapes_that_disagree_are_refused(rng):
    cpu = targets.shared_device("cpu")
    layer = Layer(cpu, rng)
    x, a, b = (x[:2] for x in layer.inputs[0])
    with pytest.raises(ValueError, match=r"a has shape \(2, 3\), not \(2, 4\)"):
        layer.run([x, a[:, :3], b], [0, 1])
    with pytest.raises(ValueError, match=r"slots of shape \(3,\) must be for one sequence, or"):
        layer.run([x, a, b], [0, 1], [0, 1, 2])
    with pytest.raises(ValueError, match="multiples of 4"):
        trueno.RecurrentState(cpu, 1, conv=(3, 18), memory=(1, 6, 6))
