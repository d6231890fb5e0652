"""Attention and gated delta layers at the sizes of real models, and on other cards."""

import numpy as np
import pytest

import trueno
from tests.backends.cuda.binaries import compiled
from tests.backends.cuda.plans import as_card, planned
from tests.graph.ops.test_kv_cache import Layer
from tests.support import targets

SLOW = pytest.mark.slow


def attention(device, heads, kv_heads, head_dim, dtype, rows, tables=()):
    cache = trueno.KvCache(device, 16, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype)

    def build(g, tensor):
        view = cache.at(tensor((rows,), "i32"), tensor((*tables, 256), "i32"))
        q, k, v = (tensor((rows, count * head_dim)) for count in (heads, kv_heads, kv_heads))
        return g.attention(q, k, v, heads, kv_heads, cache=view)

    return build


def gated_delta(device, rows):
    state = trueno.RecurrentState(device, 1, conv=(3, 4096), memory=(16, 128, 128))

    def build(g, tensor):
        shapes = (rows, 4096), (rows, 16), (rows, 16), (4096, 4), (16,), (16,)
        view = state.at(tensor((rows,), "i32"))
        return g.gated_delta(*map(tensor, shapes), key_heads=8, state=view)

    return build


@pytest.mark.parametrize(
    ("shape", "dtype", "length"),
    [((8, 1, 128), "f16", 1100), ((6, 1, 64), "f32", 150), ((2, 1, 512), "f32", 150)],
)
def test_large_tiles_and_heads_that_share_their_keys(cuda, rng, shape, dtype, length):
    layer = Layer(cuda, rng, shape, [length], dtype)
    with as_card(cuda, multiprocessors=1):
        for start, stop in ((0, 1), (1, 149), (149, 150)):
            layer.check((0, start, stop), form="one")


@pytest.mark.parametrize(
    ("architecture", "activations", "dtype", "kernel"),
    [
        (80, "int8", "f16", "attention_mma"),
        (90, "int8", "q8_0", "attention_mma"),
        (90, "int8", "f32", "attention"),
        (90, "f32", "f16", "attention"),
        (75, "int8", "f16", "attention"),
    ],
)
def test_prompts_take_tensor_cores_but_never_in_exact_mode(
    cuda, architecture, activations, dtype, kernel
):
    device = targets.shared_device("cuda", activations=activations)
    _, launch = planned(device, attention(device, 32, 8, 128, dtype, 512), architecture)
    binary = compiled(launch.kernel, architecture)
    assert launch.kernel.name == kernel
    assert binary.count(r"HMMA\.16816\.F32") == (64 if kernel == "attention_mma" else 0)
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == 0


@pytest.mark.parametrize(
    "shape",
    [
        (8, 4, 256, "f16"),
        pytest.param((64, 8, 64, "f16"), marks=SLOW),
        pytest.param((16, 2, 256, "q8_0"), marks=SLOW),
        pytest.param((16, 2, 512, "f16"), marks=SLOW),
    ],
    ids=str,
)
def test_no_kernel_spills(cuda, shape):
    builds = [attention(cuda, *shape, *step) for step in ((1,), (64, (64,)), (512,))]
    builds += [gated_delta(cuda, rows) for rows in (1, 512)]
    for kernel in {launch.kernel for build in builds for launch in planned(cuda, build)}:
        resources = compiled(kernel, 90).resources
        assert resources["STACK"] == resources["LOCAL"] == 0, kernel


@pytest.mark.simulator
def test_the_tensor_cores_tiles_have_no_bank_conflicts(simulator, cuda, rng):
    with simulator.count(memory=True) as counted:
        Layer(cuda, rng, (2, 1, 128), [70], "f16").check((0, 0, 70), form="one")
    (launch,) = (launch for launch in counted.launches if launch.name == "attention_mma")
    assert np.sum(["ldmatrix" in access.instruction for access in launch.shared]) == 32
    assert [access for access in launch.shared if access.conflicts] == []
