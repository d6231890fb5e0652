"""A kernel that starts early may touch nothing that the kernels before it could still be using."""

import ctypes

import numpy as np
import pytest

from tests import cuda_sim

from .support import faults, kernel

SOUND, READS_EARLY, WRITES_EARLY, READS_AS_CONSTANT, NEVER_WAITS, RELEASES_LATE = range(6)
X = np.arange(32, dtype=np.float32)


def scale(x, weights, y, variant=SOUND, dependent=True):
    """Launches y = x * weights, and returns CUDA's status."""
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = dependent
    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.attrs, config.numAttrs = 32, [attribute], 1
    values = (x.data.ptr, weights.data.ptr, y.data.ptr, variant)
    types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    function = kernel("overlap.scale").kernel.ptr
    (status,) = driver.cuLaunchKernelEx(config, function, (values, types), 0)
    return status


@pytest.fixture
def arrays(cupy):
    return [cupy.asarray(X) for _ in range(5)]


def test_weights_may_be_read_before_the_wait(arrays):
    a, b, weights, *_ = arrays
    with cuda_sim.count() as counted:
        scale(a, weights, b, dependent=False)
        scale(b, weights, a)
        scale(a, weights, b)
    assert [launch.is_dependent for launch in counted.launches] == [False, True, True]
    np.testing.assert_array_equal(b.get(), X**4)


@pytest.mark.parametrize(
    ("variant", "fault"),
    [
        (READS_EARLY, "a load before the wait of memory that it may still write"),
        (WRITES_EARLY, "a store before the wait of memory that it may still read"),
        (READS_AS_CONSTANT, "a read-only load, which no wait holds back"),
        (NEVER_WAITS, "missing griddepcontrol.wait"),
    ],
)
def test_a_planted_fault_fails_only_in_a_dependent_launch(cupy, arrays, variant, fault):
    a, b, weights, *_ = arrays
    scale(a, weights, b, dependent=False)
    scale(b, weights, a, variant, dependent=False)
    cupy.cuda.Device().synchronize()
    with faults(fault):
        scale(a, weights, b, dependent=False)
        scale(b, weights, a, variant)


def test_overwriting_the_result_of_the_kernel_before_fails(arrays):
    a, b, c, weights, _ = arrays
    with faults("a store before the wait of memory that it may still write"):
        scale(a, weights, b, dependent=False)
        scale(c, weights, b, WRITES_EARLY)


def test_a_kernel_that_releases_the_next_before_it_waits_lets_three_overlap(arrays):
    a, b, c, d, weights = arrays

    def read_across(middle):
        scale(a, weights, b, dependent=False)
        scale(a, weights, c, middle)
        scale(b, weights, d, READS_EARLY)
        return d.get()

    np.testing.assert_array_equal(read_across(RELEASES_LATE), X**3)
    with faults("race with an earlier kernel"):
        read_across(SOUND)


def test_cards_before_sm_90_refuse_it(arrays):
    kernel("overlap.scale").compile()
    with cuda_sim.configured(compute_capability=89):
        assert scale(*arrays[:3]).name == "CUDA_ERROR_NOT_SUPPORTED"
