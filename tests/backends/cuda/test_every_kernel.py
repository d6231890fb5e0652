"""A small, checked run of every hand-written kernel, which scripts/gpu-check sanitizes."""

import pytest

from trueno.check.cases import all_cases
from trueno.check.compare import check
from trueno.kernels.templates import shader_folder
from trueno.runtime.executor import executor_of

#: These groups repeat one kernel for each format of weights. Two formats are enough here.
BY_FORMAT = ("GEMV", "GEMM", "get_rows")
CASES = [
    case
    for case in all_cases()
    if case.group not in BY_FORMAT or case.name.startswith(("q4_k", "f16"))
]
#: Kernels that no op launches with the default settings.
OPTIONAL = {"delay", "read_all", "fp8_convert", "fp8_finish", "matmul_tf32"}
NEED_TENSOR_CORES = {"attention_mma", "narrow"}


@pytest.fixture
def launched(cuda, monkeypatch):
    """The names of the kernels that the device is given."""
    names, driver = set(), executor_of(cuda).driver
    record = driver.record

    def noting(launches, pipelines):
        names.update(launch.kernel.name for launch in launches)
        return record(launches, pipelines)

    monkeypatch.setattr(driver, "record", noting)
    return names


def test_every_kernel_runs_and_gives_numpys_result(cuda, launched):
    assert [str(outcome) for outcome in check(cuda, CASES) if not outcome.passed] == []
    expected = {path.stem for path in shader_folder("cuda").glob("*.cu")} - OPTIONAL
    if executor_of(cuda).driver.gpu.architecture < 75:
        expected -= NEED_TENSOR_CORES
    assert expected - launched == set()
