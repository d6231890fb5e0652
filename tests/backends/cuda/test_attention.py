"""Attention and gated delta layers at the sizes of real models, and on other cards."""

import numpy as np
import pytest

import trueno
from benchmarks.attention_counts import decoding_kernel, prompt_loop
from tests.backends.cuda.binaries import compiled
from tests.backends.cuda.plans import as_card, planned, skip_unless_it_runs
from tests.graph.ops.test_kv_cache import Layer
from tests.support import targets
from tests.support.plans import attention
from tests.support.tools import break_kernel

SLOW = pytest.mark.slow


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
        (75, "int8", "f16", "attention_mma"),
    ],
)
def test_prompts_take_tensor_cores_but_never_in_exact_mode(
    cuda, architecture, activations, dtype, kernel
):
    device = targets.shared_device("cuda", activations=activations)
    _, launch = planned(device, attention(device, 32, 8, 128, dtype, 512), architecture)
    binary = compiled(launch.kernel, architecture)
    assert launch.kernel.name == kernel
    assert bool(binary.count(r"HMMA\.168(8|16)\.F32")) == (kernel == "attention_mma")
    assert binary.resources["STACK"] == binary.resources["LOCAL"] == 0


def test_prompts_do_without_tensor_cores_before_sm_75(cuda):
    """NVIDIA's disassembler no longer reads that code, so only the plan is checked."""
    _, launch = planned(cuda, attention(cuda, 32, 8, 128, "f16", 512), 70)
    assert launch.kernel.name == "attention"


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
    with as_card(cuda), simulator.count(memory=True) as counted:
        Layer(cuda, rng, (2, 1, 128), [70], "f16").check((0, 0, 70), form="one")
    (launch,) = (launch for launch in counted.launches if launch.name == "attention_mma")
    assert np.sum(["ldmatrix" in access.instruction for access in launch.shared]) == 64
    assert [access for access in launch.shared if access.conflicts] == []


@pytest.mark.parametrize(
    ("architecture", "shape", "dtype", "options"),
    [
        (75, (2, 1, 64), "f16", {}),
        (80, (6, 1, 48), "f16", {"window": 70, "soft_cap": 5.0}),
        pytest.param(75, (5, 1, 32), "q8_0", {"window": 40}, marks=SLOW),
        pytest.param(80, (2, 2, 256), "f16", {}, marks=SLOW),
    ],
)
def test_prompts_are_right_on_each_kind_of_tensor_core(
    cuda, rng, architecture, shape, dtype, options
):
    skip_unless_it_runs(cuda, architecture)
    layer = Layer(cuda, rng, shape, [200, 30], dtype, **options)
    with as_card(cuda, architecture):
        layer.check((0, 0, 131), (1, 0, 30), padding=3)
        layer.check((0, 131, 200))


@pytest.mark.simulator
def test_tensor_cores_that_get_attention_wrong_are_switched_off(monkeypatch, tmp_path, rng):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    break_kernel(monkeypatch, "attention_mma", "page_at(next_page,", "page_at(0,")
    with targets.open_target("cuda") as device, pytest.warns(match="f16_attention") as said:
        Layer(device, rng, (4, 1, 128), [100], "f16").check((0, 0, 100), form="one")
    assert len(said) == 1


def test_a_prompts_keys_are_copied_ahead_with_one_page_lookup_a_step(cuda):
    loop = prompt_loop(cuda, 90)
    assert sum(op.startswith("LDGSTS") for op in loop) == 16
    assert sum(op.partition(".")[0] == "LDG" for op in loop) == 1
    assert len(loop) <= 7 * sum(op.startswith("HMMA") for op in loop)


@pytest.mark.parametrize(
    "architecture",
    [90, *(pytest.param(n, marks=[SLOW, pytest.mark.platforms]) for n in (75, 80, 86, 120))],
)
@pytest.mark.parametrize(("heads", "kv_heads", "rows"), [(32, 8, 1), (64, 8, 8)])
def test_two_blocks_of_decoding_fit_an_sm_and_none_spills(
    cuda, architecture, heads, kv_heads, rows
):
    found = decoding_kernel(cuda, architecture, heads, kv_heads, rows)
    assert found.blocks_on_an_sm >= 2 and found.spilled_bytes == 0


@SLOW
@pytest.mark.platforms
@pytest.mark.parametrize("architecture", [75, 80, 86, 120])
@pytest.mark.parametrize("shape", [(32, 8, 128, "f16"), (8, 4, 256, "f16"), (12, 2, 128, "q8_0")])
def test_a_prompts_attention_spills_on_no_card(cuda, architecture, shape):
    _, launch = planned(cuda, attention(cuda, *shape, 512), architecture)[:2]
    assert compiled(launch.kernel, architecture).resources["STACK"] == 0
