"""`python -m benchmarks`."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import llama_cpp
from tests.cli.support import ROOT
from tests.support import targets
from tests.support.tools import TINY_SCALE
from trueno.bench.plan import ModelFile, Plan
from trueno.llm.synthetic import write_random_model
from trueno.runtime.driver import DeviceInfo

pytestmark = pytest.mark.skipif(targets.HARDWARE_ONLY, reason="needs the simulator and llama.cpp")

SIMULATED = ("-m", "tests.cuda_sim", "-m", "benchmarks")
AT_A_TINY_SCALE = (
    "-c",
    "from benchmarks.__main__ import *; from tests.support.tools import TINY_SCALE;"
    "Scale.of = lambda **kind: TINY_SCALE; resources.GROWTH_TOKENS = 8; sys.exit(main())",
)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def figures_of(tmp_path, *arguments):
    done = python(*arguments, "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stderr
    return json.loads((tmp_path / "figures.json").read_text())["figures"]


@pytest.mark.slow
def test_the_simulator_gives_counts_for_both_backends_and_no_times(tmp_path):
    figures = figures_of(tmp_path, *SIMULATED, "--counts")
    assert {figure["unit"] for figure in figures} == {"count", "bytes", "x"}
    assert all("not a GPU" in f["measured_on"] for f in figures if f["engine"] == "trueno cuda")
    for engine in ("trueno wgpu", "trueno cuda"):
        mine = [f for f in figures if f["engine"] == engine and "decode" in f["subject"]]
        step = {figure["name"]: figure["value"] for figure in mine}
        assert (step["submits"], step["compilations"]) == (1, 0) and step["launches"] > 2


def test_the_simulator_refuses_to_be_timed():
    done = python(*SIMULATED, "--quick")
    assert (done.returncode, done.stdout) == (1, "") and "--counts" in done.stderr


def values_at_a_tiny_scale(tmp_path, sections, backend):
    model = write_random_model(tmp_path / "tiny.gguf")
    figures = figures_of(
        tmp_path, *AT_A_TINY_SCALE, model, "--only", sections, "--backend", backend
    )
    return {(f["engine"], f["name"], f["unit"]): f["value"] for f in figures}


def test_a_peer_and_memory_are_measured_in_the_same_run(tmp_path):
    values = values_at_a_tiny_scale(tmp_path, "gemm,memory,growth", "cpu")
    name = "GEMM f32, 16 tokens"
    ratio = values["trueno cpu", name, "GB/s"] / values["NumPy", name, "GB/s"]
    assert values["trueno cpu", f"{name} / NumPy", "x"] == pytest.approx(ratio)
    assert values["trueno cpu", "peak host memory", "MB"] > 30
    assert values["trueno cpu", "device memory gained over 8 tokens", "MB"] == 0


@pytest.mark.slow
def test_llama_cpp_runs_on_the_same_adapter(tmp_path):
    values = values_at_a_tiny_scale(tmp_path, "decode,prompt,sequences,vocabulary", "wgpu")
    for name in ("decode", "prompt of 32", "2 sequences"):
        ours, theirs = (values[e, name, "tokens/s"] for e in ("trueno wgpu", "llama.cpp Vulkan"))
        ratio = values["trueno wgpu", f"{name} / llama.cpp Vulkan", "x"]
        assert ratio == pytest.approx(ours / theirs)
    assert values["trueno", "load", "s"] > 0


def test_llama_cpp_is_given_the_same_adapter_and_its_medians_are_taken(monkeypatch, tmp_path):
    device = targets.shared_device("vulkan")
    adapters = ["another card", device.info.name.removesuffix(" on Vulkan")]

    def program(peer, name, *arguments):
        if "--list-devices" in arguments:
            return "".join(
                f"  Vulkan{i}: {a} (9 MiB, 9 MiB free)\n" for i, a in enumerate(adapters)
            )
        assert arguments[arguments.index("-dev") + 1] == "Vulkan1"
        rows = [{"n_prompt": 32, "samples_ts": [9, 1, 2]}, {"n_prompt": 0, "samples_ts": [3]}]
        if name == "llama-batched-bench":
            rows = [{"pl": n, "speed_tg": rate} for n, rate in ((1, 1), (1, 4), (2, 1), (2, 6))]
        return "\n".join(map(json.dumps, rows))

    monkeypatch.setattr(llama_cpp.Peer, "_run", program)
    plan = Plan(TINY_SCALE, ["decode", "prompt", "sequences"], [ModelFile("tiny", tmp_path)])
    found = {figure.name: figure.value for figure in llama_cpp.measure([device], plan)}
    assert found == {"prompt of 32": 2, "decode": 3, "1 sequence": 4, "2 sequences": 6}
    adapters.pop()
    (skipped,) = llama_cpp.measure([device], plan)
    assert "has no Vulkan device" in skipped.why


def test_a_published_figure_is_labelled_and_stands_only_beside_its_own_shape(tmp_path):
    files = [ModelFile(name, tmp_path) for name in ("tiny", "llama-2-7b-q4_0 (generated)")]
    plan, card = Plan(TINY_SCALE, ["decode"], files), DeviceInfo("cuda", "a card", False)
    (figure,) = llama_cpp._published(card, plan)
    assert figure.subject == files[1].name and "not measured here" in figure.measured_on
    assert not list(llama_cpp._published(replace(card, backend="wgpu"), plan))
