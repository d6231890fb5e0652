import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.tools import TINY_SCALE
from trueno import bench
from trueno.batch import plan_of_batch
from trueno.bench import chart, kernels, models, timing
from trueno.bench.plan import ModelFile, Plan
from trueno.bench.report import Engine, Figure, Report, Skipped, rounded
from trueno.check.plain_read import PATTERNS
from trueno.check.random_batch import RandomBatch
from trueno.llm.synthetic import write_random_model
from trueno.runtime.buffer import memory_of


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return ModelFile("tiny", write_random_model(tmp_path_factory.mktemp("bench") / "tiny.gguf"))


@pytest.fixture
def cpu():
    return targets.shared_device("cpu")


@pytest.fixture(autouse=True)
def single_runs(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_RUNS", 2)


def assert_every_section_is_measured(device, model):
    results = list(bench.measure([device], Plan(TINY_SCALE, bench.SECTIONS, [model])))
    figures = [result for result in results if isinstance(result, Figure)]
    absent = set() if device.info.backend == "cuda" else {"replay"}
    assert {figure.section for figure in figures} == set(bench.SECTIONS) - absent
    assert len(results) - len(figures) == len(absent)
    assert all(0 < f.value < np.inf and device.info.name in f.measured_on for f in figures)


def test_every_section_gives_figures(cpu, tiny):
    assert_every_section_is_measured(cpu, tiny)


@pytest.mark.slow
def test_every_section_gives_figures_on_every_gpu_backend(gpu, tiny):
    assert_every_section_is_measured(gpu, tiny)


def test_steps_can_be_queued_ahead_and_timed_on_every_gpu_backend(gpu, tiny):
    with trueno.llm.load(tiny.path, gpu, context=128) as model:
        before = gpu.stats.submits
        assert timing.steady_seconds(lambda: models.decode_step(model, 128), samples=1) > 0
        assert models._Runner(model, TINY_SCALE).host_seconds(1, {}) > 0
        assert gpu.stats.submits - before >= 3 + 2 * (TINY_SCALE.decode_tokens + 1)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_read_kernel_reads_every_word(gpu, pattern, rng):
    batch, words = RandomBatch(gpu), rng.integers(1, 1000, 2**17)
    sums = batch.apply(pattern.op(gpu), batch.integers(words))
    batch.execute_sync()
    assert batch.read_sync(sums).sum() == words.sum()


def test_a_rate_is_the_bytes_of_a_whole_rotation_over_its_time(gpu, monkeypatch):
    submits = []

    def one_second(batch, outputs, samples):
        batch.execute_sync(outputs)
        submits.append(plan_of_batch(batch).launches)
        return 1.0

    monkeypatch.setattr(kernels, "replay_seconds", one_second)
    read, gemv = kernels.measure(gpu, Plan(TINY_SCALE, ["gemv"]))
    weights = [x.buffers["w0"] for x in submits[-1] if x.kernel.name == "gemv"]
    matrix_bytes = 256 * 144
    assert (
        len({id(memory_of(w).handle) for w in weights}) * matrix_bytes >= TINY_SCALE.rotation_bytes
    )
    assert read.value == pytest.approx(TINY_SCALE.rotation_bytes * TINY_SCALE.passes / 1e9)
    assert gemv.value == pytest.approx(len(weights) * matrix_bytes / 1e9)
    assert gemv.ratio == pytest.approx(gemv.value / read.value)


def test_no_prompt_is_found_in_the_pool(cpu, tiny):
    with trueno.llm.load(tiny.path, cpu) as model:
        models._Runner(model, TINY_SCALE).prompt_rate(64)
        assert (model.stats.prompt_tokens, model.stats.shared_tokens) == (2 * 64, 0)


def test_a_decode_rate_leaves_out_the_prompts():
    assert models.joint_rate([[5, 6, 7]]) == 1
    assert models.joint_rate([[0, 0.5, 2, 3], [1, 2, 3]]) == 2


def test_waits_are_timed_only_inside_the_block(cpu):
    batch = RandomBatch(cpu)
    batch.relu(batch.normal(4))
    with timing.timed_waits(cpu) as waits:
        batch.execute_sync()
    batch.execute_sync()
    assert len(waits) == 1


def test_a_model_that_cannot_run_is_noted_and_the_rest_go_on(cpu, tiny, tmp_path):
    plan = Plan(TINY_SCALE, ["decode"], [ModelFile("absent", tmp_path / "absent.gguf"), tiny])
    assert [type(result) for result in bench.measure([cpu], plan)] == [Skipped, Figure]


def test_figures_of_release_0_1_are_written_again_unchanged():
    stored = json.loads(Path(__file__).with_name("released_figures.json").read_bytes())
    report = Report(stored["devices"], [Figure(**figure) for figure in stored["figures"]])
    again = json.loads(report.json())
    assert again | {"date": stored["date"], "host": stored["host"]} == stored
    assert "3.17x one" in report.table()


def test_engines_stand_side_by_side_and_bars_are_to_scale():
    ours = Engine("ours", "A & B <1>").figure("decode", "model", "decode", 300, "tokens/s")
    report = Report([], [ours, replace(ours, engine="peer", value=100)])
    assert report.table().splitlines()[-1].split() == ["decode", "tokens/s", "300", "100"]
    bars = ElementTree.fromstring(chart.draw(report)).findall("{*}rect")[-2:]
    long, short = (int(bar.get("width")) for bar in bars)
    assert long == pytest.approx(3 * short, abs=2)


def test_figures_keep_three_digits():
    shown = [rounded(value) for value in (0, 7, 0.012345, 12.345, 12345.6, -0.5)]
    assert shown == ["0", "7", "0.0123", "12.3", "12,346", "-0.500"]
