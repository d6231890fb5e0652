"""The native backend's threads, cache and choice, and how it shares a launch list with NumPy."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trueno
from tests.support import oracles, targets
from tests.support.guards import assert_close, compute
from trueno.backends import cpu, selection
from trueno.backends.cpu import open_native
from trueno.backends.cpu.cores import macos_cores, usable_threads, windows_cores
from trueno.backends.cpu.llvm import compiler
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.printer import Printer
from trueno.backends.cpu.llvm.processor import host_processors
from trueno.backends.cpu.pool import Pool
from trueno.core import code_cache
from trueno.core.expr import Expr, position
from trueno.graph.ops.scatter import Scatter
from trueno.quant.random import random_weights
from trueno.runtime import executor
from trueno.runtime.program import plan_of


def opened(threads):
    return open_native(trueno.Config("cpu"), host_processors()[0], threads)


def layers(rng, normal):
    g = trueno.ComputeGraph()
    x = g.input("x", (70, 256))
    for _ in range(8):
        w = g.constant(random_weights(rng, "q4_k", (256, 256), 0.1))
        x = x + g.mul_mat(g.rms_norm(x, g.constant(normal(256))), w).tanh()
        x = x + g.attention(x, x, x, 4, 4) - x.mean(0)
    g.output("y", x)
    return g


def test_any_number_of_threads_gives_the_same_bits_in_one_native_call(rng, normal, monkeypatch):
    g, x, results, calls = layers(rng, normal), normal(70, 256), [], []
    run = Pool.run
    for threads in (1, 2, 7):
        with opened(threads) as device, monkeypatch.context() as patch:
            program = device.compile(g)
            patch.setattr(Pool, "run", lambda *given: calls.append(1) or run(*given))
            results += [program.run_sync({"x": x}).outputs["y"] for _ in range(5)]
    assert len(calls) == len(results)
    assert np.isfinite(results[0]).all() and results[0].std() > 0.1
    assert all(np.array_equal(result, results[0]) for result in results)


def test_threads_sleep_when_idle_and_end_with_the_device(rng, normal):
    before = set(threading.enumerate())
    with opened(3) as device:
        device.compile(layers(rng, normal)).run_sync({"x": normal(70, 256)})
        own = set(threading.enumerate()) - before
        assert sum(thread.name == "trueno-cpu" for thread in own) == 2
        if hasattr(time, "pthread_getcpuclockid"):
            clocks = [time.pthread_getcpuclockid(thread.ident) for thread in own]
            used = sum(map(time.clock_gettime, clocks))
            time.sleep(0.3)
            assert sum(map(time.clock_gettime, clocks)) - used < 0.02
    assert not any(thread.is_alive() for thread in own)


@pytest.mark.skipif(sys.platform != "linux", reason="these are files of Linux")
@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({}, "", 8),
        ({}, "3", 3),
        ({}, "many", 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, "64", 8),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, "", 2),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, "", 3),
        ({f"sys/fs/cgroup/cpu/cpu.cfs_{x}_us": "100000" for x in ("quota", "period")}, "", 1),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "1",
            },
            "",
            8,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n // 2}"
                for n in range(16)
            },
            "",
            4,
        ),
    ],
)
def test_threads_follow_affinity_quotas_and_cores(tmp_path, monkeypatch, files, variable, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", "utf-8")
    assert usable_threads(tmp_path) == expected


def test_windows_gives_a_thread_to_each_performance_core():
    """Six fast cores with two threads each, and eight efficient ones."""
    cores = [(1, 1)] * 6 + [(0, 0)] * 8
    records = b"".join(struct.pack("<IIBB38x", 0, 48, *core) for core in cores)

    def describe(relation, buffer, size):
        fits = relation == 0 and size[0] >= len(records)
        size[0] = len(records)
        return fits and ctypes.memmove(buffer, records, len(records))

    assert windows_cores(SimpleNamespace(GetLogicalProcessorInformationEx=describe)) == 6


@pytest.mark.parametrize(("levels", "expected"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_macos_gives_a_thread_to_each_performance_core(levels, expected):
    known = {b"hw.physicalcpu": 10, b"hw.logicalcpu": 20, **levels}

    def ask(name, value, size, new_value, new_size):
        value[0] = known.get(name, 0)
        return 0 if name in known else -1

    assert macos_cores(SimpleNamespace(sysctlbyname=ask)) == expected


def storing(number, processor):
    """The text of a routine that stores `number`."""
    code = Code("store", processor)
    (out,) = code.arguments("*i64")
    out[0] = number
    return code.finish().text


def stored_by(loaded):
    out = ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address)(ctypes.byref(out))
    return out.value


def test_code_for_one_processor_is_never_taken_for_anothers(tmp_path, monkeypatch):
    """Machines with different processors may share a home folder."""
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    compiled_for, machine_code = [], compiler.machine_code

    def noted(text, processor):
        compiled_for.append(processor)
        return machine_code(text, processor)

    monkeypatch.setattr(compiler, "machine_code", noted)
    compiler.load.cache_clear()
    text = storing(7, host_processors()[0])
    for processor in host_processors():
        assert stored_by(compiler.load(text, processor)) == 7
    assert compiled_for == list(host_processors())


@pytest.mark.skipif(sys.platform != "linux", reason="it counts mappings in /proc")
def test_code_that_nothing_uses_is_unloaded_and_leaves_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    monkeypatch.setattr(code_cache, "MOST_FILES", 10)
    monkeypatch.setattr(code_cache, "_WRITES_BETWEEN_TRIMS", 1)
    monkeypatch.setattr(compiler, "_LIBRARIES_FOR_A_LINKER", 16)
    processor, load = host_processors()[0], compiler.load.__wrapped__

    def executable_bytes():
        lines = [line.split() for line in Path("/proc/self/maps").read_text("utf-8").splitlines()]
        spans = [line[0].split("-") for line in lines if "x" in line[1]]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    kept = load(storing(-1, processor), processor)
    before = executable_bytes()
    for number in range(60):
        assert stored_by(load(storing(number, processor), processor)) == number
    assert executable_bytes() - before < 10 * 4096
    assert stored_by(kept) == -1
    assert len(list((tmp_path / "cpu").iterdir())) == 10
    assert compiler.load.cache_info().maxsize < 10_000


@pytest.mark.parametrize("target", targets.select("native", "vulkan", "cuda"))
def test_a_device_keeps_few_pipelines_and_programs_outlive_theirs(target, monkeypatch, normal):
    monkeypatch.setattr(executor, "KEPT_PIPELINES", 1)
    x, programs = normal(70), {}
    with targets.open_target(target) as device:
        for function in (np.tanh, np.exp):
            g = trueno.ComputeGraph()
            g.output("y", function(g.input("x", x.shape)))
            programs[function] = device.compile(g)
        assert len(executor.executor_of(device).pipelines) == 1
        compiler.load.cache_clear()
        for function, program in programs.items():
            assert_close(program.run_sync({"x": x}).outputs["y"], function(x))


def test_division_by_multiplication_is_exact_for_every_position():
    """The worst cases lie just below a multiple, near the largest position."""
    processor = host_processors()[0]
    divisors = [3, 7, 641, 1000, 65_537, 151_936, 2**24 + 1, 2**30 + 1]
    code = Code("divide", processor)
    x, out = code.arguments("*i32", "*i32")
    for n, divisor in enumerate(divisors):
        symbol = Expr("symbol", "i32")
        printer = Printer(code, {symbol: (x + 8 * n).load(8)})
        out[8 * n] = printer((position(symbol, 2**31) // divisor).value)
    loaded = compiler.load(code.finish().text, processor)
    column = np.array(divisors)[:, None]
    last_multiple = (2**31 - 1) // column * column
    given = np.hstack([column - 1, column, last_multiple, last_multiple - 1]).astype(np.int32)
    given = np.hstack([given, 2**31 - 1 - given])
    found = np.zeros_like(given)
    divide = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(loaded.address)
    divide(given.ctypes.data, found.ctypes.data)
    np.testing.assert_array_equal(found, given // column)


def _scattered(g, x):
    return Scatter("add")(x, g.constant([2, -1, 2], "i32"), x[:3])


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: np.cumsum(x, 0),
        lambda g, x: np.cumsum(x, 1),
        lambda g, x: np.argsort(x),
        lambda g, x: np.concatenate([x * n for n in range(70)]),
        _scattered,
    ],
    ids=["scan of columns", "scan of rows", "long sort", "decomposed join", "scatter"],
)
def test_no_built_in_op_falls_back_to_numpy(build, normal):
    g, x = trueno.ComputeGraph(), normal(5, 600)
    g.output("y", build(g, g.input("x", x.shape)))
    program = targets.shared_device("native").compile(g)
    assert all(isinstance(launch.kernel, Routine) for launch in plan_of(program).launches)
    expected = targets.shared_device("cpu").compile(g).run_sync({"x": x}).outputs["y"]
    assert_close(program.run_sync({"x": x}).outputs["y"], expected)


def test_a_long_row_of_which_only_the_values_are_wanted_is_sorted_by_numpy(normal):
    g, x = trueno.ComputeGraph(), normal(600)
    g.output("y", np.sort(g.input("x", x.shape)))
    program = targets.shared_device("native").compile(g)
    assert not any(isinstance(launch.kernel, Routine) for launch in plan_of(program).launches)
    np.testing.assert_array_equal(program.run_sync({"x": x}).outputs["y"], np.sort(x))


def test_code_is_kept_on_disk_and_made_again_if_damaged(tmp_path, monkeypatch, normal):
    monkeypatch.setenv("TRUENO_CACHE", str(tmp_path))
    x, machine_code, made = normal(70), compiler.machine_code, []
    monkeypatch.setattr(compiler, "machine_code", lambda *x: made.append(x) or machine_code(*x))

    def compilations():
        """As in a new process."""
        made.clear()
        compiler.load.cache_clear()
        with opened(1) as device:
            assert_close(compute(device, lambda b: b.upload(x).tanh()), np.tanh(x))
        return len(made)

    assert (compilations(), compilations()) == (2, 0)
    first, second = (tmp_path / "cpu").iterdir()
    whole = first.read_bytes()
    for damaged in (b"", whole[:-40], whole[:99] + b"\xff\xfe" + whole[101:], second.read_bytes()):
        first.write_bytes(damaged)
        assert (compilations(), compilations()) == (1, 0)
    monkeypatch.setenv("TRUENO_CACHE", str(first))  # No folder can be made there.
    assert compilations() == 2


def test_a_numpy_kernel_runs_between_native_ones_and_reads_packed_weights(rng, normal):
    device = targets.shared_device("native")
    product = trueno.Kernel("product", numpy=lambda x, w: x @ w.T)

    class Own(device.dispatcher_type):
        def dispatch_mul_mat(self, node, out, x, weight):
            self.emit(product, {"x": x, "w": weight, "out": out})

    g, x, w = trueno.ComputeGraph(), normal(3, 64), random_weights(rng, "q5_0", (37, 64))
    g.output("y", g.mul_mat(g.input("x", x.shape).tanh(), g.constant(w)).relu())
    found = device.compile(g, dispatcher=Own).run_sync({"x": x}).outputs["y"]
    assert_close(found, np.maximum(np.tanh(x) @ oracles.weights(w).T, 0))


def test_cpu_is_native_and_numpy_is_an_adapter_of_it():
    def name(**settings):
        with trueno.open_device("cpu", **settings) as device:
            return device.info.name

    assert name() == name(adapter="RTX 4090") == name(adapter=7) != "NumPy"
    assert name(adapter="numpy") == name(adapter=1) == "NumPy"


def test_without_the_extra_cpu_is_numpy():
    program = (
        "import sys; sys.modules['llvmlite'] = None; import numpy, trueno;"
        "print(trueno.open_device('cpu').info.name, trueno.jit(lambda x: x + 1)(numpy.ones(1)))"
    )
    settings = os.environ | {"TRUENO_BACKEND": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=settings, text=True)
    assert printed.split() == ["NumPy", "[2.]"]


@pytest.mark.parametrize("has_extra", [True, False])
def test_with_no_gpu_only_the_librarys_own_work_moves_to_the_cpu(monkeypatch, has_extra):
    look = selection._look
    monkeypatch.setattr(selection, "_default_devices", {})
    monkeypatch.setattr(
        selection,
        "_look",
        lambda *given: [x for x in look(*given) if x.is_software and x.backend != "cuda"],
    )
    if not has_extra:
        monkeypatch.setattr(cpu, "host_processors", lambda: ())
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        device = selection.given_or_default(None)
        (remark,) = (str(remark.message) for remark in remarks)
        assert trueno.GpuCommandBatch().device.info.backend == "wgpu"
        assert trueno.open_device().info.backend == "wgpu"
    assert device.info.backend == ("cpu" if has_extra else "wgpu")
    assert ("--backend wgpu" in remark) == has_extra
    assert "\n" not in remark
    assert selection.given_or_default(None) is device


@pytest.mark.parametrize("present", ["dri", "nvidia0", "dxg", "null"])
def test_the_gpu_packages_are_loaded_only_where_a_gpu_may_be(tmp_path, present):
    (tmp_path / present).touch()
    program = (
        "import sys, numpy, trueno; from trueno.core.host import has_no_gpu;"
        "has_no_gpu.__defaults__ = (sys.argv[1],); sys.modules['cupy_backends'] = None;"
        "trueno.jit(lambda x: x + 1)(numpy.ones(1)); print('wgpu' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed.split() == [str(present != "null" or sys.platform != "linux")]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_long_sorts_are_stable_and_put_nan_last(rng, dtype):
    x = (rng.standard_normal((3, 700)) * [[3], [1e9 / 8], [0]]).astype(dtype)
    if x.dtype.kind == "f":
        x[0, :6] = np.nan, np.inf, -np.inf, 0.0, -0.0, -np.nan
    elif dtype is np.int64:
        x[1] *= 2**30
    device = targets.shared_device("native")
    order, values = trueno.jit(lambda x: (np.argsort(x, stable=True), np.sort(x)), device=device)(x)
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))
    np.testing.assert_array_equal(values, np.sort(x), strict=True)
