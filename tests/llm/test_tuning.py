"""The first `load(warm=True)` on a GPU times the candidates. Here the clocks are fakes."""

import json
from dataclasses import replace

import pytest

import trueno
from tests.support import targets
from tests.support.tools import break_kernel
from trueno.kernels import tiles
from trueno.kernels.timing import Candidate, QuickSearch, replay_seconds
from trueno.llm import tuning
from trueno.llm.engine.steps import StepRunner
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.runtime.program import plan_of

pytestmark = pytest.mark.skipif(not targets.select("vulkan"), reason="needs a wgpu adapter")


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    shape = replace(SHAPES["tiny"], layers=1)
    return write_random_model(tmp_path_factory.mktemp("tuning") / "model.gguf", shape)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The programs that were timed. The one with more launches is the faster."""
    programs = []

    def clock(program):
        programs.append(program)
        return 1 / len(plan_of(program).launches)

    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "SECONDS", 3600)
    monkeypatch.setattr(tuning, "is_timed", lambda device: True)
    monkeypatch.setattr(tuning, "replay_seconds", clock)
    # Quantizing x apart takes one launch more.
    monkeypatch.setattr(tuning, "CANDIDATES", [("inline_tokens", "token", (0, 1))])
    monkeypatch.setattr(StepRunner, "warm", lambda *_: None)
    return programs


def inline_tokens_after(path, warm):
    with trueno.open_device("wgpu") as device, trueno.llm.load(path, device, warm=warm):
        return tiles.tiles_of(device).inline_tokens


def test_the_faster_candidate_is_chosen_once_and_kept_for_that_model(timed, model_file, tmp_path):
    assert inline_tokens_after(model_file, warm=False) == 1 and not timed
    assert inline_tokens_after(model_file, warm=True) == 0 and timed
    timed.clear()
    assert [inline_tokens_after(model_file, warm) for warm in (True, False)] == [0, 0]
    other = write_random_model(tmp_path / "other.gguf", replace(SHAPES["tiny"], layers=2))
    assert inline_tokens_after(other, warm=False) == 1 and not timed


@pytest.mark.parametrize(
    ("right", "wrong"), [("params.eps", "1e3"), ("fn run(", "fn misnamed(")], ids=["sum", "source"]
)
def test_a_faster_candidate_that_is_wrong_is_never_chosen(
    timed, model_file, monkeypatch, right, wrong
):
    break_kernel(monkeypatch, "quantize", right, wrong)
    assert inline_tokens_after(model_file, warm=True) == 1


def test_a_damaged_file_is_made_again_and_a_released_one_is_added_to(timed, model_file):
    with trueno.open_device("wgpu") as device:
        path = tiles.store_tiles(device, replace(tiles.default_tiles(device), gemm_tokens=2))
    sound = json.loads(path.read_text())
    inline_tokens_after(model_file, warm=True)
    stored = json.loads(path.read_text())
    assert stored["tiles"] == sound["tiles"]
    (model,) = stored["models"]
    for damage in ("{", json.dumps(sound | {"models": {model: {"inline_tokens": 77}}})):
        path.write_text(damage)
        assert inline_tokens_after(model_file, warm=False) == 1
        assert inline_tokens_after(model_file, warm=True) == 0
        assert json.loads(path.read_text())["models"] == stored["models"]


def test_the_search_ends_within_its_seconds(monkeypatch):
    elapsed = [0.0]

    def slow_trial(*_):
        elapsed[0] += 3
        return False

    monkeypatch.setattr(QuickSearch, "_wins", slow_trial)
    search = QuickSearch(targets.shared_device("vulkan"), 20, replay_seconds, lambda: elapsed[0])
    search.best_tiles([Candidate("gemm_tokens", 2, trueno.ComputeGraph())] * 50)
    assert 12 <= elapsed[0] <= 20


def test_every_candidate_is_a_choice():
    assert all(set(values) <= set(tiles.CHOICES[name]) for name, _, values in tuning.CANDIDATES)


@pytest.mark.slow
def test_every_kind_of_work_runs_and_agrees_under_the_real_clock(timed, model_file, monkeypatch):
    kinds = [
        ("int8_dot", "prompt", (0,)),
        ("gemv_rows", "token", (4,)),
        ("attention_threads", "attention", (64,)),
    ]
    monkeypatch.setattr(tuning, "CANDIDATES", kinds)
    monkeypatch.setattr(tuning, "_PROMPT_TOKENS", 8)
    monkeypatch.setattr(tuning, "_CONTEXT", 128)
    monkeypatch.setattr(tuning, "replay_seconds", lambda x: timed.append(x) or replay_seconds(x))
    inline_tokens_after(model_file, warm=True)
    assert len(set(map(id, timed))) == 2 * len(kinds)
