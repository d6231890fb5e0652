"""A model on several devices answers as it does on one."""

import asyncio
import gc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import trueno
from tests.llm.engine.support import (
    KINDS,
    SMALL,
    device_held,
    load,
    tokens_with_guesses,
    with_limits,
)
from tests.llm.placement.support import EXACT, plans_of, split_model
from tests.support import targets
from trueno.backends import selection
from trueno.backends.selection import DeviceChain
from trueno.core.errors import DeviceError, OutOfMemoryError
from trueno.llm.engine.plans import StepShape
from trueno.llm.engine.sizes import least_budget
from trueno.llm.models.network import Blueprint
from trueno.llm.placement import layout
from trueno.llm.placement.parts import Parts
from trueno.llm.placement.weights import Weights
from trueno.llm.synthetic import SHAPES, ModelShape, write_random_model
from trueno.runtime.executor import executor_of

EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 64}
MODELS = {
    "dense": replace(SMALL, layers=6),
    "mixture": replace(SMALL, architecture="qwen3moe", layers=4, settings=EXPERTS),
    "windows and shared KV": KINDS["windows and shared KV"],
    "recurrent": replace(
        KINDS["recurrent"],
        layers=4,
        settings=KINDS["recurrent"].settings | {"nextn_predict_layers": 1},
    ),
}
IDS = np.random.default_rng(0).integers(3, 300, 70).tolist()
GREEDY = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}
TWO = ("native", "native")


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    @cache
    def written(kind, tied=False):
        path = tmp_path_factory.mktemp("model") / "small.gguf"
        return write_random_model(path, MODELS[kind], dtype="f32", tied=tied)

    return written


@pytest.mark.parametrize("kind", MODELS)
async def test_batching_prefixes_preemption_and_speculation_work_across_the_cut(path_of, kind):
    prompts = [IDS[:40], IDS[:36] + IDS[50:55], IDS[20:25] * 6, IDS[60:]]
    with load(path_of(kind)) as whole:
        expected = [whole.generate_sync(prompt, **GREEDY).tokens for prompt in prompts]
        next_turn = [*prompts[0], *expected[0], *IDS[:5]]
        expected_next = whole.generate_sync(next_turn, **GREEDY).tokens
    with split_model(path_of(kind), ("cpu", "cpu"), cache_tokens=128, max_sequences=4) as model:
        for speculate in (None, "auto"):
            with device_held(model):
                calls = (model.generate(x, speculate=speculate, **GREEDY) for x in prompts)
                tasks = [asyncio.create_task(call) for call in calls]
                await asyncio.sleep(0.05)
            assert [done.tokens for done in await asyncio.gather(*tasks)] == expected
        assert tokens_with_guesses(model, prompts[0], expected[0], **GREEDY) == expected[0]
        assert model.generate_sync(next_turn, **GREEDY).tokens == expected_next
        stats = model.stats
    assert stats.shared_tokens and stats.steps < stats.generated_tokens
    # A hybrid's slots let too few run at once to fill its pool.
    assert stats.preemptions or kind == "recurrent"
    assert 0 < stats.accepted_tokens < stats.guessed_tokens


@pytest.mark.parametrize(
    ("kind", "tied", "devices"),
    [("dense", False, 2), ("dense", False, 3), ("dense", True, 2), ("mixture", False, 2)],
)
def test_no_weight_crosses_while_decoding_and_each_cut_is_one_copy(path_of, kind, tied, devices):
    with split_model(path_of(kind, tied), ["cpu"] * devices, share=1.2 / devices) as model:
        model.generate_sync(IDS[:1], **GREEDY)
        before = [device.stats for device in model.devices]
        model.generate_sync(IDS[1:2], **GREEDY)
        pairs = list(zip((device.stats for device in model.devices), before, strict=True))
        crossings = plans_of(model)[StepShape(1)].crossings
        weights = trueno.llm.model.engine_of(model).runner.weights
        on_cpu = [key for key, buffer in weights.items() if buffer.device is model.devices[-1]]
    if kind == "mixture":
        # One more brings the embedding's row.
        assert all("_exps" in key or key == "token_embd.weight" for key in on_cpu)
        assert 1 < crossings == 1 + 2 * sum("down_exps" in key for key in on_cpu)
    else:
        # An embedding that is the output matrix too is on the first device.
        assert crossings == devices - 1 + tied
    steps = GREEDY["max_tokens"]
    assert sum(now.submits - then.submits for now, then in pairs) == steps * (crossings + 1)
    uploaded = sum(now.bytes_uploaded - then.bytes_uploaded for now, then in pairs)
    assert uploaded / steps < crossings * 4 * SMALL.width + 500


@pytest.mark.parametrize("kind", ["dense", "mixture"])
@pytest.mark.parametrize(
    "first",
    ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in targets.select("vulkan", "cuda"))],
)
def test_a_long_prompt_takes_the_cpus_weights_through_the_first_device(
    path_of, kind, first, monkeypatch
):
    monkeypatch.setattr(layout, "is_worth_visiting", lambda device: True)
    monkeypatch.setattr(layout, "_UPLOAD_RATE", 1e15)
    with load(path_of(kind)) as whole:
        expected = whole.logits_sync(IDS[:64], chunk=64)
    with split_model(path_of(kind), (first, "native"), share=0.85) as model:
        for chunk, has_visits in ((64, True), (8, False)):
            np.testing.assert_allclose(model.logits_sync(IDS[:64], chunk), expected, atol=2e-3)
            (plan,) = [x for s, x in plans_of(model).items() if s.rows == chunk and s.keeps_logits]
            products = [x for x in plan.launches if "mul_mat" in x.label or "experts" in x.label]
            places = {buffer.device for launch in products for buffer in launch.buffers.values()}
            assert (places == {model.device}) == has_visits


def test_the_next_chunk_of_a_prompt_starts_before_the_last_device_is_waited_for(
    path_of, monkeypatch
):
    with split_model(path_of("dense"), ("cpu", "cpu"), context=2048, warm=True) as model:
        events = []
        for name, device in zip(("first", "second"), model.devices, strict=True):
            driver = executor_of(device).driver

            def submit(*work, name=name, real=driver.submit):
                events.append(f"{name} starts")
                wait = real(*work)
                return lambda: events.append(f"{name} ends") or wait()

            monkeypatch.setattr(driver, "submit", submit)
            monkeypatch.setattr(driver, "queues", True)
        model.generate_sync(IDS * 16, max_tokens=1)
    assert events[:4] == ["second starts", "second ends", "first starts", "second starts"]


def test_a_model_that_fits_the_first_device_is_not_split(path_of):
    with trueno.open_device("cpu") as a, trueno.open_device("cpu") as b:
        with trueno.llm.load(path_of("dense"), [a, b]) as model:
            assert (model.devices, b.stats.bytes_in_use) == ((a,), 0)
            assert "the whole model" in str(model.placement)
        for wrong in ([], [a, a], [a, "cpu"]):
            with pytest.raises(ValueError, match="device"):
                trueno.llm.load(path_of("dense"), wrong)


def test_a_model_that_fits_nowhere_is_refused_with_the_figures_before_a_weight_is_read(path_of):
    small = {"memory_limit": "100 KiB"}
    with trueno.open_device("cpu", **small) as a, trueno.open_device("cpu", **small) as b:
        with pytest.raises(MemoryError, match=r"needs .* of weights.* 0.1 MiB free and .* 0.1 MiB"):
            trueno.llm.load(path_of("dense"), [a, b], **EXACT)
        assert a.stats.bytes_uploaded == b.stats.bytes_uploaded == 0


def test_one_gpu_is_never_left_and_the_refusal_shows_how_to_add_the_cpu(path_of, gpu_target):
    with targets.open_target(gpu_target, memory_limit="100 KiB") as gpu:
        advice = f'device=.gpu, trueno.open_device."cpu".., or --device {gpu.info.backend},cpu'
        with pytest.raises(MemoryError, match=advice):
            trueno.llm.load(path_of("dense"), gpu)


@pytest.mark.skipif(not targets.select("cuda"), reason="the only GPU here is a software adapter")
def test_under_auto_a_model_spreads_by_itself_unless_a_gpu_is_required(path_of, monkeypatch):
    import cupy  # noqa: F401  Without it, a host with no GPU's files goes straight to the CPU.

    monkeypatch.setattr(selection, "_default_devices", {})
    monkeypatch.setenv("TRUENO_MEMORY_LIMIT", "200 KiB")
    chain = DeviceChain.of(None)
    first, *_, last = chain.devices()
    assert (first.info.backend, last.info.backend, last.config.memory_limit) == (
        "cuda",
        "cpu",
        None,
    )
    with trueno.llm.load(path_of("dense"), **EXACT) as model:
        assert model.devices[-1] is last
    for variable, value in (("TRUENO_REQUIRE_GPU", "1"), ("TRUENO_BACKEND", "cuda")):
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setenv(variable, value)
            trueno.llm.load(path_of("dense"), **EXACT)


def test_if_an_allocation_fails_all_the_same_it_places_again_with_less(tmp_path, monkeypatch):
    path = write_random_model(tmp_path / "m.gguf", replace(SHAPES["tiny"], layers=8), dtype="f32")
    has, reads = path.stat().st_size * 0.8, []
    with trueno.open_device("cpu") as first, trueno.open_device("cpu") as second:
        driver, read = executor_of(first).driver, Weights.read
        allocate = driver.allocate

        def allocate_within(nbytes, zeroed):
            if first.stats.bytes_in_use + nbytes > has:
                raise OutOfMemoryError("the driver has no more")
            return allocate(nbytes, zeroed)

        monkeypatch.setattr(driver, "allocate", allocate_within)
        monkeypatch.setattr(Weights, "read", lambda *given: reads.append(read(*given)))
        with trueno.llm.load(path, [first, second], **EXACT) as model, load(path) as whole:
            assert model.devices == (first, second) and first.stats.bytes_in_use <= has
            expected = whole.generate_sync(IDS, **GREEDY).tokens
            assert model.generate_sync(IDS, **GREEDY).tokens == expected
    assert len(reads) == 2  # Once for each of the two models.


@pytest.mark.parametrize("failing", [0, 1])
def test_if_a_device_fails_in_mid_step_requests_get_the_error_and_memory_comes_back(
    path_of, failing, monkeypatch
):
    with split_model(path_of("mixture"), ("cpu", "cpu")) as model:
        expected = model.generate_sync(IDS[:9], **GREEDY).tokens
        driver, calls = executor_of(model.devices[failing]).driver, iter(range(7))

        def submit(*work, real=driver.submit):
            if next(calls, None) is None:
                raise DeviceError("the card fell off the bus")
            return real(*work)

        with monkeypatch.context() as patch:
            patch.setattr(driver, "submit", submit)
            with pytest.raises(DeviceError, match="fell off"):
                model.generate_sync(IDS[:9], **GREEDY)
        assert model.stats.free_pages == model.stats.pages
        assert model.generate_sync(IDS[:9], **GREEDY).tokens == expected
        model.close()
        gc.collect()
        assert [device.stats.bytes_in_use for device in model.devices] == [0, 0]


_QWEN3_30B = SHAPES["mixture"].settings | {"expert_count": 128}
LARGE = {
    "Qwen3-32B": ModelShape("qwen3", 64, 5120, 25_600, 64, 8, 128, 151_936, 40_960),
    "Qwen3-30B-A3B": ModelShape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, 40_960, _QWEN3_30B),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("gibibytes", [6, 8, 12, 16])
def test_a_model_that_is_too_large_fills_the_card(name, gibibytes, monkeypatch):
    """Models of published sizes, which are placed and never made."""
    shape, has = LARGE[name], gibibytes * 2**30
    network = Blueprint(shape.metadata, shape.vocab_size, "output.weight".__eq__, context=40_960)
    monkeypatch.setattr(layout, "host_bytes_left", lambda: 2**36)
    with trueno.open_device("cpu") as card, trueno.open_device("cpu") as cpu:
        monkeypatch.setattr(layout, "usable_bytes", {card: has, cpu: 2**36}.get)
        with_limits(monkeypatch, card, shares_host_memory=False)
        parts = Parts(network, dict.fromkeys(network.shapes, "q4_k"))
        least = least_budget(network.states, context=4096)
        found = layout.Placer(parts, DeviceChain.of([card, cpu]), least).layout()
    share = found.placement.shares[0]
    assert len(found.devices) == 2 and found.budget.context >= 8192
    assert 0.85 * has <= share.weights + share.state + share.temporaries <= has
    assert share.weights + share.state >= 0.7 * has
