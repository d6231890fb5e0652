"""scripts/gpu-check, with stand-ins for the GPU, the sanitizer and the benchmarks."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import trueno
from tests.support import targets
from tests.support.rehearsal.script import SCRIPT, load_script

CARDS = [{"backend": name, "name": "a card", "is_software": False} for name in ("cuda", "wgpu")]
GPU = {"found": CARDS, "unavailable": {}}
PLAIN = """
import os, sys
def test_plain():
    assert os.environ["TRUENO_TEST_HARDWARE"] == "1" and "pytest_asyncio" not in sys.modules
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    module = load_script()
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


def test_the_files_that_it_names_exist():
    real = load_script()
    paths = [*real.SUITES, *real.NEEDLESS, *real.PARTS, *real.SANITIZED, real.DECODING]
    assert [path for path in paths if not (real.ROOT / path).exists()] == []


def test_a_missing_package_is_named_before_anything_runs(script, check):
    script.PACKAGES = ["pytest", "no_such_package"]
    status, stages = check()
    assert status == 2 and "lacks no_such_package: pip install" in stages["devices"]["reason"]


def test_a_file_that_is_run_in_parts_has_each_test_run_once(script, check, tmp_path):
    script.PARTS = {os.path.relpath(tmp_path / "test_five.py", script.ROOT): 2}
    _, stages = check(test_five="".join(f"def test_{n}(): pass\n" for n in range(5)))
    assert [part["counts"]["passed"] for part in stages["tests"]["parts"].values()] == [2, 3]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backends", [["cuda"], ["cuda", "wgpu"]], ids=" and ".join)
def test_a_rehearsal_of_the_whole_script_passes(tmp_path, backends):
    options = ["--wgpu"] if "wgpu" in backends else []
    command = [sys.executable, "-m", "tests.support.rehearsal", *options, tmp_path]
    done = subprocess.run(command, cwd=SCRIPT.parents[1], capture_output=True, text=True)
    report = json.loads((tmp_path / "report.json").read_text())
    stages = report["stages"]
    parts = [part for stage in stages.values() for part in stage.get("parts", {}).values()]
    assert [part["output"] for part in parts if "output" in part] == []
    assert done.returncode == 0, (done.stdout, stages["benchmarks"].get("output"))
    assert report["backends"] == backends
    skipped = [name for name, stage in stages.items() if stage["status"] == "skipped"]
    assert skipped == ([] if "wgpu" in backends else ["probes"])
    engines = {figure["engine"] for figure in stages["benchmarks"]["figures"]["figures"]}
    assert engines >= {f"trueno {backend}" for backend in backends}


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
        test_oracle="import an_oracle",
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
    assert reasons == {"an_oracle is not installed", "hypothesis is not installed"}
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
    assert "1 hazard" in parts[f"racecheck {tmp_path}"]["output"]
