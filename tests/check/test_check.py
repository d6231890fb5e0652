import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import trueno
from tests.support import targets
from tests.support.tools import break_kernel
from trueno.check.cases import all_cases
from trueno.check.compare import check, relative_error
from trueno.check.random_batch import RandomBatch
from trueno.graph.methods.base import graph_of
from trueno.graph.op import RECORDS
from trueno.graph.ops.layout import Slice
from trueno.kernels.templates import Shader, shader_folder
from trueno.quant.formats import FORMATS
from trueno.runtime.executor import executor_of


def named(group, name):
    return [case for case in all_cases() if (case.group, case.name) == (group, name)]


def test_the_cases_cover_every_op():
    used = set()
    for case in all_cases():
        case.build(batch := RandomBatch(targets.shared_device("cpu")))
        used |= {node.op.value for node in graph_of(batch).nodes if not node.is_leaf}
    # An op that is only made of others has no kernel of its own to check.
    own = {name: record for name, record in RECORDS.items() if "trueno." in record.__module__}
    assert used >= {name for name, record in own.items() if record.decompose is None}


def test_the_cases_reach_every_kernel_and_every_format_in_each_product(monkeypatch):
    launched = defaultdict(str)

    def record(launches, pipelines):
        for kernel in (launch.kernel for launch in launches):
            launched[kernel.name] += repr(kernel.defines) if isinstance(kernel, Shader) else ""

    with trueno.open_device("wgpu") as device:
        monkeypatch.setattr(executor_of(device).driver, "compile", lambda kernel: None)
        monkeypatch.setattr(executor_of(device).driver, "record", record)
        outcomes = list(check(device, all_cases()))
    assert not any(outcome.passed for outcome in outcomes), "nothing ran, so nothing may pass"
    written = {path.stem for path in shader_folder("wgsl").glob("*.wgsl")} - {"grid"}
    assert set(launched) >= written | {"elementwise", "reduce"}
    for dtype, form in FORMATS.items():
        for kernel in ("gemv", "gemm" if form.is_quantized else "matmul", "get_rows"):
            assert repr(dtype) in launched[kernel]


def test_a_sound_device_passes_the_last_case_of_each_group(gpu):
    cases = {case.group: case for case in all_cases()}.values()
    assert [str(outcome) for outcome in check(gpu, cases) if not outcome.passed] == []


@pytest.mark.slow
def test_a_sound_device_passes_every_case(device):
    assert [str(outcome) for outcome in check(device, all_cases()) if not outcome.passed] == []


def test_a_broken_kernel_fails_its_own_case_alone(gpu_target, monkeypatch):
    monkeypatch.setattr(Slice, "element", lambda self, at, x: x[at])
    with targets.open_target(gpu_target) as device:
        outcomes = check(device, named("layout", "slice") + named("layout", "transpose"))
        assert [outcome.passed for outcome in outcomes] == [False, True]


def test_a_kernel_that_does_not_compile_is_a_failure_and_not_the_end(monkeypatch):
    break_kernel(monkeypatch, "softmax", "exp(", "no_such_function(")
    with trueno.open_device("wgpu") as device:
        broken, sound = check(device, named("rows", "softmax") + named("elementwise", "relu"))
    assert not broken.passed and "no_such_function" in str(broken) and sound.passed


def test_an_error_of_a_thousandth_in_a_quantized_product_is_caught(gpu):
    (case,) = named("GEMV", "q4_k")

    def slightly_off(batch):
        return batch.scale(case.build(batch), 1.001 if batch.device is gpu else 1)

    exact, off = check(gpu, [case, replace(case, build=slightly_off)])
    assert exact.passed and not off.passed


def test_nan_and_a_wrong_index_are_never_close():
    assert relative_error(np.array([1, np.nan]), np.ones(2)) == math.inf
    assert relative_error(np.array([100_000]), np.array([100_001])) == math.inf
