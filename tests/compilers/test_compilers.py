"""Real runs' shaders meet each platform's compilers and limits. A broken one meets them too."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.compilers.collect import wgsl_of, without_running
from tests.compilers.faults import COMPILERS, find_faults
from tests.compilers.tools import ROOT
from tests.support import targets
from tests.support.profiles import PROFILES
from tests.support.reference import mean_kl, reference_logits
from trueno.check.cases import all_cases
from trueno.check.compare import check
from trueno.kernels.templates import shader_folder
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.runtime.executor import executor_of

pytestmark = pytest.mark.platforms

#: Between them, these two get every variant: with subgroups, and without.
COMPILERS_OF = {"apple": ["AMD"], "directx": ["FXC"]}
SUITES = ["tests/graph", "tests/llm/models/test_models.py"]

FRAME = """
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
%s
@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) t: u32) { %s }
"""
BROKEN = {
    "Tint: .*uniform control flow": ("", "if out[t] > 0.0 { workgroupBarrier(); }"),
    "Tint: .*16400 bytes": ("var<workgroup> s: array<f32, 4100>;", "s[t] = 1.0; out[t] = s[9];"),
    "naga: ": ("", "out[t] = t;"),
    "fast math: .* with itself": ("", "out[t] = f32(out[t] != out[t]);"),
    "fast math: .* infinity": ("", "var b = 0xff800000u; out[t] = bitcast<f32>(b);"),
    "AMD: it spills": (
        "",
        "var a: array<f32, 400>; for (var i = 0u; i < t; i++) { a[u32(out[i])] = out[i + 1u]; }"
        "out[t] = a[t];",
    ),
    "FXC: .*X3003": (
        "alias Pair = array<f32, 2>;",
        "let a = Pair(out[0], out[1]); let b = array(out[2], out[3]); out[t] = a[t] + b[t];",
    ),
    "FXC: .*X3(500|511|550)": (
        "",
        "var v: array<vec4<f32>, 2>; for (var i = 0u; i < t; i++) { v[i / 4u][i % 4u] = out[i]; }"
        "out[t] = v[0].x + v[1].w;",
    ),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One layer with a real model's widths, which decide how kernels are tiled."""
    widths = {"width": 2048, "ffn_width": 8192, "heads": 16, "kv_heads": 4, "head_dim": 128}
    shape = replace(SHAPES["tiny"], layers=1, **widths)
    return write_random_model(tmp_path_factory.mktemp("wide") / "m.gguf", shape, biases=True)


def assert_sound(sources, profile, compilers):
    faults = find_faults(sources, profile, compilers)
    assert not faults, "\n".join(f"{name}\n{text}" for name, text in faults.items())


def test_each_check_refuses_a_shader_broken_for_it():
    sources = {expected: FRAME % parts for expected, parts in BROKEN.items()}
    faults = find_faults(sources | {"sound": FRAME % ("", "out[t] = 1.0;")}, "webgpu", COMPILERS)
    assert "sound" not in faults
    for expected in BROKEN:
        assert re.search(expected, faults[expected]), faults[expected]


def test_a_profile_refuses_a_kernel_with_too_many_buffers():
    names = [f"x{n}" for n in range(8)]
    source = "".join(f"var<storage, read> {name}: array<f32>;" for name in names)
    source += (FRAME % ("", f"out[t] = {'[t] + '.join(names)}[t];")).replace("@group(0)", "")
    kernel = trueno.Kernel("sum", wgsl=source, threads=64)
    with targets.open_profile("directx") as device:
        executor_of(device).driver.compile(kernel)
    with targets.open_profile("apple") as device, pytest.raises(trueno.TruenoError, match="8"):
        executor_of(device).driver.compile(kernel)


def test_no_hand_written_shader_computes_with_an_infinity():
    """Only generated kernels make one, where it is NumPy's result."""
    files = [path for path in shader_folder("wgsl").rglob("*.wgsl") if path.name != "entry.wgsl"]
    assert files and not [x.name for x in files if "negative_infinity" in x.read_text("utf-8")]


def shaders_of_model(path, profile):
    def answer(device):
        with trueno.llm.load(path, device, context=4096) as model, without_running():
            model.generate_sync([1] * 40, max_tokens=2, temperature=0.7, ignore_eos=True)

    return wgsl_of(answer, profile)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_models_shaders_suit_the_platform(wide, profile):
    sources = shaders_of_model(wide, profile)
    assert_sound(sources, profile, ["AMD"] if profile == "apple" else [])
    # FXC takes seconds for each, so here it gets the shortest variant of each kernel.
    longest_first = sorted(sources, key=lambda name: -len(sources[name]))
    shortest = {name.partition("-")[0]: sources[name] for name in longest_first}
    assert len(shortest) >= 5
    if profile == "directx":
        assert_sound(shortest, profile, ["FXC"])


@pytest.mark.parametrize("profile", ["apple", "old-integrated"])
def test_a_model_decodes_with_every_fast_path_and_with_none(tmp_path, profile):
    path, ids = write_random_model(tmp_path / "m.gguf"), np.arange(5, 11).tolist()
    with targets.open_profile(profile) as device, trueno.llm.load(path, device) as model:
        assert mean_kl(reference_logits(path, ids), model.logits_sync(ids, chunk=1)) < 6e-3


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("profile", COMPILERS_OF)
def test_the_shaders_of_every_op_and_format_suit_the_platform(wide, profile):
    with without_running():
        sources = wgsl_of(lambda device: list(check(device, all_cases())), profile)
    assert len(sources) > 100
    assert_sound(sources | shaders_of_model(wide, profile), profile, COMPILERS_OF[profile])


def passes(*arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-6000:]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("profile", PROFILES)
def test_the_op_and_model_suites_pass_under_the_profile(profile):
    options = ["--no-fxc", "--no-amd", "-k", "vulkan"]
    passes("tests.compilers", *SUITES, *options, TRUENO_TEST_PROFILE=profile)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 16])
def test_nothing_depends_on_a_subgroups_size(size):
    """Lavapipe's subgroup is its vector, which has 8 lanes in the other tests."""
    # Mesa 22.3's cache would give code for another width.
    variables = {"LP_NATIVE_VECTOR_WIDTH": str(32 * size), "MESA_SHADER_CACHE_DISABLE": "true"}
    passes("tests.compilers.subgroups", str(size), **variables)
