"""scripts/gpu-check, with stand-ins for the GPU, the sanitizer and the benchmarks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import trueno
from tests.support import targets

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu-check"
CARDS = [{"backend": name, "name": "a card", "is_software": False} for name in ("cuda", "wgpu")]
GPU = {"found": CARDS, "unavailable": {}}
PLAIN = """
import os, sys
def test_plain():
    assert os.environ["TRUENO_TEST_HARDWARE"] == "1" and "pytest_asyncio" not in sys.modules
"""


def loaded():
    module = ModuleType("gpu_check")
    module.__file__ = str(SCRIPT)
    exec(compile(SCRIPT.read_text(), SCRIPT, "exec"), vars(module))
    return module


@pytest.fixture
def script(tmp_path, monkeypatch):
    module = loaded()
    module.FIND_DEVICES = f"print({json.dumps(GPU)!r})"
    module.BENCHMARK = ["-c", "import sys; open(sys.argv[1], 'w').write('[7]')"]
    module.SUITES = module.SANITIZED = [str(tmp_path)]
    module.PROBES = module.DECODING = str(tmp_path / "first.py")
    (tmp_path / "first.py").write_text("def test_cuda(): pass\ndef test_wgpu(): pass")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return module


@pytest.fixture
def check(script, tmp_path):
    def run(without=("probes", "decoding"), **files):
        script.STAGES = {k: v for k, v in script.STAGES.items() if k not in without}
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(source)
        status = script.main([str(tmp_path / "report.json")])
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["passed"] == (status == 0)
        return status, report["stages"]

    return run


def test_without_a_gpu_it_fails_and_says_why(tmp_path):
    real = [x for x in trueno.list_devices() if x.backend == "wgpu" and not x.is_software]
    if real or targets.has_nvidia_gpu():
        pytest.skip("this machine has a GPU")
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no GPU was found" in done.stdout and "cuda: no NVIDIA driver" in done.stdout
    assert list(json.loads((tmp_path / "gpu-check.json").read_text())["stages"]) == ["devices"]


def test_it_ends_within_ten_minutes_though_everything_hangs(script, check, monkeypatch):
    """On a clock that jumps to the end of each wait."""
    now, run = [0.0], script.run

    def hang(command, deadline, **variables):
        if command[1:] == ["-c", script.FIND_DEVICES]:
            return run(command, deadline)
        now[0] = max(now[0], deadline)
        return {"status": "timeout", "output": ""}

    script.run, script.time = hang, SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(script.shutil, "which", lambda *_, **__: "compute-sanitizer")
    _, stages = check(without=(), test_plain=PLAIN)
    assert [stage["status"] for stage in stages.values()] == ["passed", *["timeout"] * 5]
    assert 0 < now[0] < 590
    assert all((SCRIPT.parents[1] / path).exists() for path in loaded().SUITES)


@pytest.mark.slow
def test_its_real_tests_load_without_plugins(tmp_path):
    real = loaded()
    paths = [*real.SUITES, *real.SANITIZED, real.PROBES, real.DECODING]
    options = ["--collect-only", "-q", "-p", "tests.support.standalone"]
    log = str(tmp_path / "outcomes")
    command = [sys.executable, "-m", "pytest", *options, *paths]
    done = real.run(command, time.monotonic() + 600, TRUENO_TEST_OUTCOMES=log)
    assert done["status"] == "passed", done["output"]


def test_a_wrong_probe_or_a_backend_that_decodes_nothing_fails_it(script, check, tmp_path):
    script.PROBES = str(tmp_path / "probes.py")
    status, stages = check(
        without=("tests",), probes="def test_f16(): assert False", first="def test_cuda(): pass"
    )
    assert (status, stages["probes"]["status"]) == (1, "failed")
    assert stages["decoding"]["reason"] == "nothing ran on wgpu"


def test_it_runs_without_plugins_and_names_the_packages_that_it_missed(check):
    status, stages = check(
        hypothesis="raise ModuleNotFoundError(\"No module named 'hypothesis'\")",
        psutil="raise ModuleNotFoundError(\"No module named 'psutil'\")",
        test_memory="import psutil",
        test_mixed=PLAIN
        + """
from hypothesis import given
from hypothesis import settings
from hypothesis import strategies
@settings(max_examples=3)
@given(strategies.integers())
def test_property(n): assert False
async def test_coroutine(tmp_path): assert tmp_path.exists()
""",
    )
    assert status == 0
    assert stages["tests"]["counts"] == {"passed": 2, "skipped": 2}
    reasons = {why for part in stages["tests"]["parts"].values() for why in part["skip_reasons"]}
    assert reasons == {"psutil is not installed", "hypothesis is not installed"}
    assert stages["sanitizer"]["reason"] == "compute-sanitizer is not installed"
    assert stages["benchmarks"]["figures"] == [7]


def test_a_failure_is_reported_and_the_later_stages_still_run(check):
    status, stages = check(test_bad="async def test_bad(): assert 1 + 1 == 3")
    (part,) = stages["tests"]["parts"].values()
    assert (status, stages["tests"]["status"]) == (1, "failed")
    assert ["(1 + 1) == 3" in detail for detail in part["failures"].values()] == [True]
    assert stages["benchmarks"]["status"] == "passed"


def test_it_does_not_pass_when_no_test_ran_or_no_figure_came(script, check):
    script.BENCHMARK = ["-c", "pass"]
    status, stages = check(test_nothing="import pytest; pytest.skip(allow_module_level=True)")
    assert (status, stages["tests"]["reason"]) == (1, "no test ran")
    assert stages["benchmarks"]["status"] == "failed"


def test_a_stage_that_hangs_is_stopped_and_keeps_its_results(script, check):
    script.BUDGETS = {**script.BUDGETS, "devices": 3, "tests": 3}
    started = time.monotonic()
    status, stages = check(test_slow=PLAIN + "def test_hang(): import time; time.sleep(600)")
    assert time.monotonic() - started < 60
    assert (status, stages["tests"]["status"]) == (1, "timeout")
    assert stages["tests"]["counts"] == {"passed": 1}


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
def test_a_sanitizers_finding_fails_the_check(check, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\ntool=$3; shift 3; "$@"\n'
        'if [ "$tool" = --tool=racecheck ]; then echo "1 hazard"; exit 1; fi\n'
    )
    sanitizer.chmod(0o755)
    status, stages = check(test_plain=PLAIN)
    parts = stages["sanitizer"]["parts"]
    assert status == 1
    assert [part["status"] for part in parts.values()] == ["passed", "failed", "passed"]
    assert "1 hazard" in parts["racecheck"]["output"]
