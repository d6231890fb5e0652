import pytest

from tests.support import targets


@pytest.fixture
def host():
    """For what does not depend on a kernel."""
    return targets.shared_device("cpu")


@pytest.fixture
def wgpu():
    if not targets.select("vulkan"):
        pytest.skip("this machine's GPU has no wgpu adapter")
    return targets.shared_device("vulkan")
