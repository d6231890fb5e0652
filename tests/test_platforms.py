"""Windows, macOS and Linux on Arm, as far as they can be had here."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.compilers.tools import ROOT
from tests.compilers.windows import run_python

pytestmark = pytest.mark.platforms

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "optional-dependencies"
]
WITHOUT_CUDA = [name for name in EXTRAS if not name.startswith(("cuda", "fp8", "dev"))]


def test_the_host_tests_pass_on_windows_python():
    options = ["-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider"]
    printed = run_python("-m", "pytest", *options, "tests/test_hosts.py")
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", printed, re.MULTILINE), printed


def test_a_directx_adapter_that_computes_nothing_is_passed_over(tmp_path):
    """Debian 12's Wine has one: it poses as a graphics card, and ignores every dispatch."""
    code = "import trueno; print('chose', trueno.open_device('wgpu').info.name)"
    printed = run_python("-c", code, TRUENO_CACHE=f"Z:{tmp_path}")
    assert "on D3D12 failed to open: it gets a first, simple kernel wrong" in printed
    assert "on Vulkan" in printed.partition("chose")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "python", "extras"),
    [
        ("x86_64-pc-windows-msvc", "3.11", [*WITHOUT_CUDA, "cuda"]),
        ("aarch64-pc-windows-msvc", "3.12", ["llm"]),
        ("aarch64-apple-darwin", "3.11", WITHOUT_CUDA),
        ("x86_64-apple-darwin", "3.11", ["llm"]),
        ("aarch64-manylinux_2_31", "3.11", [*WITHOUT_CUDA, "cuda"]),
    ],
)
def test_every_dependency_has_a_wheel(platform, python, extras):
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "pyproject.toml",
        "--only-binary=:all:",
    ]
    command += [f"--python-platform={platform}", f"--python-version={python}"]
    command += [f"--extra={name}" for name in extras]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "\nwgpu==" in done.stdout, done.stderr
