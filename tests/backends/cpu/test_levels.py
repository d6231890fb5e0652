"""Every instruction set that this machine runs gives NumPy's results, and so do Arm's, emulated."""

import re

import numpy as np
import pytest

import trueno
from tests.backends.cpu.levels import BY_NAME, outcomes
from tests.compilers.tools import ROOT, installed, run
from tests.graph.ops.test_products import assert_product
from tests.support import CACHE
from tests.support.guards import apply, compute
from trueno.backends.cpu import driver, open_native, pool
from trueno.backends.cpu.kernels.part import driver_of
from trueno.backends.cpu.llvm import compiler
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.instructions import from_half, to_half
from trueno.backends.cpu.llvm.processor import host_processors
from trueno.check.cases import all_cases
from trueno.quant.formats import FORMATS
from trueno.runtime.executor import executor_of
from trueno.runtime.recorder import Recorder


@pytest.fixture(params=host_processors(), ids=lambda processor: processor.name)
def processor(request):
    return request.param


@pytest.fixture
def native(processor):
    with open_native(trueno.Config("cpu"), processor, threads=2) as device:
        yield device


def test_every_check_passes(processor):
    found = outcomes(processor, all_cases())
    assert len(found) > 100
    assert [str(outcome) for outcome in found if not outcome.passed] == []


@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("dtype", ["q4_0", "q5_0", "q8_0"])
def test_the_largest_levels_do_not_saturate(native, dtype, byte):
    blocks = np.full((6, FORMATS[dtype].block_bytes), byte, np.uint8)
    blocks[:, :2] = np.float16([1]).view(np.uint8)
    w = trueno.QuantizedArray.from_bytes(blocks, dtype, (3, 64))
    x = np.float32([[1] * 64, [-1] * 64])
    assert_product(native, apply(native, "mul_mat", x, w), x, w)


def test_every_float16_is_read_and_rounded_as_numpy_does(native, processor):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        nudged = halves.astype(np.float32) * np.float32([1 + 2**-11, 1 - 2**-12, 1.0007, 3]).repeat(
            2**14
        )
    code = Code("halves", processor)
    for task in code.tasks():
        at = task * code.lanes
        code.buffer("read")[at] = from_half(code, (code.ramp(code.lanes) + at).to("i16"))
        rounded = to_half(code, (code.buffer("x") + at).load(code.lanes))
        code.buffer("rounded")[at] = from_half(code, rounded)
    executor, kernel = executor_of(native), code.finish()
    buffers = {name: native.upload(nudged) for name in ("x", "read", "rounded")}
    (recorder := Recorder(executor)).launch(kernel, 2**16 // code.lanes, buffers, {})
    own = driver_of(executor)
    executor.worker.call(own.submit, own.record(recorder.launches, [own.compile(kernel)]))
    np.testing.assert_array_equal(buffers["read"].read_sync(), halves)
    expected = nudged.clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(buffers["rounded"].read_sync(), expected)


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh", "floor", "rint"])
def test_functions_hold_over_the_whole_range(native, name):
    sizes = np.float32([*np.geomspace(1e-44, 3e38, 500), *np.linspace(0, 150, 500), np.inf, np.nan])
    x, function = np.concatenate([sizes, -sizes]), getattr(np, name)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    found = compute(native, lambda batch: function(batch.upload(x)))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-44)


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("name", "triple"),
    [("Arm dot product", "arm64-apple-darwin"), ("Neon", "aarch64-unknown-linux-gnu")],
)
def test_arm_code_compiles(monkeypatch, name, triple):
    """The kernels are compiled as the checks ask for them, and nothing is run."""
    made = {}

    def compiled(text, processor):
        if text not in made:
            made[text] = compiler.machine_code(text, processor, triple)
        return compiler.Loaded(1, None)

    monkeypatch.setattr(driver, "load", compiled)
    monkeypatch.setattr(pool, "load", compiled)
    monkeypatch.setattr(pool.Pool, "run", lambda *_: None)
    outcomes(BY_NAME[name], [case for case in all_cases() if case.group != "get_rows"])
    words = np.concatenate([np.frombuffer(code, "<u4", len(code) // 4) for code in made.values()])
    is_sdot = (words & 0xFFE0FC00 == 0x4E809400) | (words & 0xFFC0F400 == 0x4F80E000)
    assert len(made) > 50
    assert (is_sdot.sum() > 100) == (name == "Arm dot product")


def emulated_python(*arguments, chip="max", **variables):
    qemu = installed("/usr/bin/qemu-aarch64"), "-L", installed("/usr/aarch64-linux-gnu")
    python, packages = installed(CACHE / "arm/python/bin/python3"), CACHE / "arm/packages"
    path = f"{packages}:{ROOT}"
    return run(*qemu, "-cpu", chip, python, *arguments, PYTHONPATH=path, **variables)


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("chip", "name"), [("cortex-a76", "Arm dot product"), ("cortex-a72", "Neon")]
)
def test_linux_on_arm_uses_the_dot_product_where_the_chip_has_it(chip, name):
    program = "from trueno.backends import cpu; print(cpu.find_devices()[0].name)"
    assert emulated_python("-c", program, chip=chip).strip() == f"native {name}"


@pytest.mark.platforms
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["Arm dot product", pytest.param("Neon", marks=pytest.mark.slow)])
def test_every_check_passes_on_an_emulated_arm(tmp_path, name):
    printed = emulated_python("-m", "tests.backends.cpu.levels", name, TRUENO_CACHE=tmp_path)
    assert re.search(r"^(\d{3}) of \1 cases passed", printed, re.MULTILINE), printed
