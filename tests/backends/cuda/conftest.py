import pytest

from tests.support import targets
from trueno.backends.cuda import paths
from trueno.kernels.paths import may_take
from trueno.runtime.executor import executor_of


@pytest.fixture(autouse=True)
def _needs_cuda(request):
    if not targets.select("cuda"):
        pytest.skip("there is no NVIDIA GPU")
    if request.node.get_closest_marker("simulator") and targets.has_nvidia_gpu():
        pytest.skip("this process is using a real GPU")


@pytest.fixture
def cuda():
    return targets.shared_device("cuda")


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def simulator():
    from tests import cuda_sim

    # A path's first use runs its trial, whose launches no test means to count.
    device = targets.shared_device("cuda")
    for path in (paths.DEPENDENT_LAUNCH, paths.INT8_TENSOR_CORES):
        assert executor_of(device).worker.call(may_take, device, path)
    yield cuda_sim
    assert cuda_sim.reset() is None, "a kernel faulted"
