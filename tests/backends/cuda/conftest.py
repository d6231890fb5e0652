import pytest

from tests.support import targets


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

    yield cuda_sim
    assert cuda_sim.reset() is None, "a kernel faulted"
