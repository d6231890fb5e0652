"""Scientific NumPy programs, unchanged, are right or are refused by name."""

import pytest

import trueno
from benchmarks.numpy_programs import stencil
from benchmarks.programs import PROGRAMS
from tests.support import targets
from tests.tracing.support import assert_as_numpy

RUN = [name for name, program in PROGRAMS.items() if not program.refusal]


@pytest.mark.filterwarnings("ignore:.*float32=True")
@pytest.mark.parametrize("name", RUN)
@pytest.mark.parametrize(
    "target",
    [
        *targets.select("cpu"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in targets.select("native", "vulkan")),
    ],
)
def test_a_program_gives_numpys_result(target, name):
    program = PROGRAMS[name]
    assert_as_numpy(targets.shared_device(target), program.function, *program.arguments(6))


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - RUN))
def test_a_program_that_cannot_run_is_refused_with_its_cause(name):
    program = PROGRAMS[name]
    with pytest.raises(trueno.TruenoError, match=program.refusal):
        trueno.jit(program.function, device=targets.shared_device("cpu"))(*program.arguments(6))


def test_the_stencils_benchmark_runs():
    figures = list(stencil(targets.shared_device("native"), samples=1, steps=3))
    assert len(figures) == 4 and all("NumPy" in str(figure) for figure in figures)
