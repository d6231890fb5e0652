import gc
import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support import targets
from tests.support.slow_variants import slow_variants

# A developer's own settings must not decide what a test runs on.
for variable in list(os.environ):
    if variable.startswith("TRUENO_") and not variable.startswith("TRUENO_TEST_"):
        del os.environ[variable]

# A shell's background job inherits an ignored Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
targets.prepare()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # A run on hardware or under a profile has one or two targets, and so time for every variant.
    if not (targets.HARDWARE_ONLY or targets.PROFILE):
        for item in slow_variants(items):
            item.add_marker(pytest.mark.slow)

    # These need Wine, qemu or Node, so they run only when -m names them: `-m slow` does not.
    if "platforms" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if _is_of_platforms(item)])
        items[:] = [item for item in items if not _is_of_platforms(item)]


def pytest_collection_finish():
    # Each full collection would otherwise walk all that the oracles' packages have made.
    gc.collect()
    gc.freeze()


def _is_of_platforms(item):
    return item.get_closest_marker("platforms") is not None


@pytest.fixture(params=targets.select(*targets.TARGETS))
def target(request):
    """The name of each target in turn."""
    return request.param


@pytest.fixture(params=targets.select("vulkan", "cuda"))
def gpu_target(request):
    """One target for each GPU backend."""
    return request.param


@pytest.fixture
def device(target):
    return targets.shared_device(target)


@pytest.fixture
def exact_device(target):
    return targets.shared_device(target, activations="f32")


@pytest.fixture
def gpu(gpu_target):
    return targets.shared_device(gpu_target)


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def normal(rng):
    """`normal(3, 4)` is a seeded float32 array of that shape."""
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)
