"""The context that a model gets, and the memory that its sequences take."""

import weakref
from dataclasses import replace

import pytest

import trueno
from benchmarks.engine_counts import SHAPE_8B
from tests.llm.engine.support import KINDS, SMALL, load, slow_on_gpus, with_limits
from tests.support import targets
from trueno.core.errors import OutOfMemoryError
from trueno.llm.convert.gguf_writer import write_model
from trueno.llm.engine import sizes
from trueno.llm.engine.states import DeviceState
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.model import engine_of
from trueno.llm.models.network import Blueprint
from trueno.llm.models.state import Kv, Recurrent
from trueno.llm.synthetic import write_random_model
from trueno.runtime.buffer import memory_of

LARGE = Blueprint(SHAPE_8B.metadata, SHAPE_8B.vocab_size, lambda name: False)
GIB = 2**30
ANSWER = {"max_tokens": 5, "ignore_eos": True}


def prompt(seed, length):
    return [(seed + 7 * position) % 251 for position in range(length)]


@pytest.fixture
def small_start(monkeypatch):
    """Pools and plans start at 32 tokens, so that they soon have to grow."""
    for module in ("sizes", "steps"):
        monkeypatch.setattr(f"trueno.llm.engine.{module}.SHORT_CONTEXT", 32)


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_chat_costs_no_more_for_the_model_s_own_context(path_of, kind):
    def costs(**options):
        with targets.open_target("native") as device:
            model = trueno.llm.load(path_of(kind), device, **options)
            model.generate_sync(range(40), **ANSWER)
            return model.context, device.stats

    (own, found), (_, short) = costs(), costs(context=4096)
    assert own == 32_768
    assert (found.launches, found.compilations) == (short.launches, short.compilations)
    assert found.bytes_in_use <= short.bytes_in_use


def test_longrope_keeps_the_context_at_which_its_results_are_those_of_short_texts(tmp_path):
    file = GgufFile.open(write_random_model(tmp_path / "plain.gguf", SMALL, dtype="f32"))
    factors = trueno.quantize([2.0] * 16, "f32")
    tensors = file.tensors | {f"rope_factors_{x}.weight": factors for x in ("long", "short")}
    formats, shapes = ({n: getattr(t, a) for n, t in tensors.items()} for a in ("dtype", "shape"))
    write_model(tmp_path / "long.gguf", "f32", file.metadata, formats, shapes, tensors.get)
    assert load(tmp_path / "long.gguf", context=None).context == 4096
    assert load(tmp_path / "long.gguf", context=20_000).context == 20_000


@pytest.mark.parametrize(
    ("free", "context", "tokens"),
    [
        (GIB * 3 // 4, 4096, 4096),
        (4 * GIB, 16_384, 16_384),
        (64 * GIB, 131_072, 262_144),
        (None, 8192, 8192),
    ],
)
def test_the_context_is_what_half_of_the_host_s_free_memory_holds(
    monkeypatch, free, context, tokens
):
    monkeypatch.setattr(sizes, "usable_bytes", lambda device: free)
    least = sizes.least_budget(LARGE.states, context=4096)
    budget = sizes.largest_budget(targets.shared_device("cpu"), least, 131_072, 64)
    assert (budget.context, budget.tokens) == (context, tokens)


@slow_on_gpus
@pytest.mark.parametrize("kind", KINDS)
def test_pools_grow_as_they_are_used_and_keep_what_they_held(target, path_of, kind, small_start):
    prompts = [prompt(0, 20), prompt(1, 70), prompt(2, 70), prompt(3, 70), prompt(1, 130)]
    with load(path_of(kind), "native", context=256, cache_tokens=512) as fixed:
        expected = [fixed.generate_sync(ids, **ANSWER) for ids in prompts]
    with load(path_of(kind), target, context=256) as model:
        state, taken = engine_of(model).runner.state, []
        for ids, done in zip(prompts, expected, strict=True):
            assert model.generate_sync(ids, **ANSWER) == done
            taken.append(state.allocated[-1] if kind != "recurrent" else state.allocated[0])
        assert taken == [2, 8, 16, 16, 32] and model.stats.shared_tokens == 64


def test_a_penalty_reaches_more_tokens_than_the_first_plans_had_room_for(path_of, monkeypatch):
    options = {"repetition_penalty": 5, **ANSWER}
    expected = load(path_of("full"), context=256).generate_sync(prompt(0, 200), **options)
    monkeypatch.setattr("trueno.llm.engine.steps.SHORT_CONTEXT", 32)
    monkeypatch.setattr("trueno.llm.engine.steps.MOST_BIASES", 0)
    assert load(path_of("full"), context=256).generate_sync(prompt(0, 200), **options) == expected


def test_large_windows_leave_room_for_a_long_context(monkeypatch):
    """Gemma 4 31B's layers, on a card where its weights leave 6 GiB."""
    rotary, device = LARGE.states[0].rotary, targets.shared_device("cpu")
    states = [Kv(16, 256, rotary, window=1024)] * 50 + [Kv(4, 512, rotary)] * 10
    monkeypatch.setattr(sizes, "usable_bytes", lambda device: 6 * GIB)
    with_limits(monkeypatch, device, shares_host_memory=False)
    budget = sizes.largest_budget(device, sizes.least_budget(states, context=4096), 262_144, 64)
    assert budget.context > 40_000 and budget.nbytes <= 4.5 * GIB


def test_a_pool_grows_in_little_more_memory_than_it_then_takes(tmp_path, small_start, monkeypatch):
    path = write_random_model(tmp_path / "m.gguf", replace(SMALL, layers=6), dtype="f32")
    with targets.open_target("cpu") as device:
        model, alive = trueno.llm.load(path, device, context=256), []
        model.generate_sync(prompt(0, 100), **ANSWER)
        runner, allocate = engine_of(model).runner, DeviceState._allocate
        old = [weakref.ref(memory_of(x.buffer).handle) for x in runner.state._buffers_in(0)]

        def watched(*arguments):
            alive.append(sum(handle() is not None for handle in old))
            return allocate(*arguments)

        monkeypatch.setattr(DeviceState, "_allocate", watched)
        model.generate_sync(prompt(0, 120), max_tokens=20, ignore_eos=True)
        assert alive == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pool_that_cannot_grow_makes_do(path_of, kind, small_start, monkeypatch):
    with load(path_of(kind), context=256) as model:
        expected = load(path_of(kind), context=256).generate_sync(prompt(1, 50), **ANSWER)
        model.generate_sync(prompt(0, 50), **ANSWER)

        def refuse(*arguments):
            raise OutOfMemoryError("another program took it")

        monkeypatch.setattr(DeviceState, "_allocate", refuse)
        assert model.generate_sync(prompt(1, 50), **ANSWER) == expected
        with pytest.raises(MemoryError, match="the KV pool holds 64"):
            model.generate_sync(prompt(2, 100), **ANSWER)
        assert model.stats.free_pages == model.stats.pages


@slow_on_gpus
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_that_side_requests_evict_comes_back_from_the_host(target, path_of, kind):
    def last_turn(host_cache, target):
        options = {"cache_tokens": 128, "max_sequences": 1, "host_cache": host_cache}
        with load(path_of(kind), target, **options) as model:
            for seed in range(3):
                model.generate_sync(prompt(seed, 100), max_tokens=1)
            before = model.stats.prompt_tokens
            done = model.generate_sync(prompt(0, 104), logprobs=0, **ANSWER)
            return [entry.logprob for entry in done.logprobs], model.stats.prompt_tokens - before

    (expected, cold), (found, fed) = last_turn(0, "native"), last_turn(2**22, target)
    assert (cold, fed) == (104, 8) and found == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_pages_cross_to_the_host_from_a_cache_that_lies_in_several_buffers(tmp_path, monkeypatch):
    path = write_random_model(tmp_path / "m.gguf", replace(SMALL, heads=4, kv_heads=4), dtype="f32")
    with targets.open_target("vulkan", activations="f32") as device:
        with_limits(monkeypatch, device, binding_bytes=3 * 512 * 32 * 2 * 4)
        options = {"context": 512, "cache_tokens": 512, "host_cache": 2**22}
        model = trueno.llm.load(path, device, kv_dtype="f32", **options)
        expected = model.generate_sync(prompt(0, 100), **ANSWER)
        model.generate_sync(prompt(1, 500), max_tokens=1)
        assert model.generate_sync(prompt(0, 100), **ANSWER) == expected
        assert model.stats.shared_tokens == 96


def test_a_refusal_names_the_setting_that_asks_for_too_much(path, monkeypatch):
    monkeypatch.setattr(sizes, "usable_bytes", lambda device: 2**25)
    assert load(path, context=None).context == 4096
    with pytest.raises(MemoryError, match=r"needs .* a smaller cache_tokens \(--cache-tokens\)"):
        load(path, cache_tokens=5_000_000)
    with pytest.raises(MemoryError, match="a smaller context or"):
        load(path, context=5_000_000)


def test_a_window_and_a_recurrent_state_do_not_grow_with_the_context():
    states = [Kv(2, 128, LARGE.states[0].rotary, window=64), Recurrent((3, 96), (2, 16, 16))]
    short, long = (sizes.least_budget(states, context=context) for context in (1024, 65536))
    with trueno.open_device("cpu") as device:
        kept = DeviceState(
            device, [device] * len(long.states), long, [pool.size for pool in long.pools().all]
        )
        assert short.nbytes == long.nbytes == kept.nbytes


@pytest.mark.slow
def test_a_context_of_32768_works_in_memory_that_follows_its_tokens(path_of):
    with load(path_of("recurrent"), "native", context=None, kv_dtype="f16") as model:
        state = engine_of(model).runner.state
        for length in (5000, 12_000, 32_760):
            done = model.generate_sync(prompt(0, length), **ANSWER)
            assert len(done.tokens) == 5 and length <= 16 * state.allocated[0] < 2 * length
        assert model.stats.prompt_tokens < 32_760 + 2 * 64
