import os
import re
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support import targets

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

#: What only compiles more of the same kernels, which takes most of the suite's time.
_SLOW_VARIANTS = re.compile(
    r"(graph/ops/test_(?!records|elementwise)|graph/test_fusion|llm/|tracing/).*\[(.*-)?opengl\b"
    r"|test_mul_mat_in_every_format\[vulkan-\w+-35"
    r"|test_each_request_gets_the_tokens_that_it_gets_alone\[.*vulkan"
    r"|test_logits_match_transformers\[(vulkan|cuda)-(mi|smol|granite|phi|glm|gemma3|qwen3_moe)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items if not (targets.HARDWARE_ONLY or targets.PROFILE) else ():
        if _SLOW_VARIANTS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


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
