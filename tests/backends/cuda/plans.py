"""The launches that the CUDA dispatcher chooses for full-sized work, without memory or a run."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from tests.support import targets
from tests.support.plans import launches_of
from trueno.kernels.paths import forced
from trueno.runtime.executor import executor_of

MULTIPROCESSORS = 132
#: The most shared memory of a block, by architecture, from NVIDIA's programming guide.
SHARED_KIB = {61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@contextmanager
def as_card(device, architecture=None, multiprocessors=MULTIPROCESSORS):
    """Choose kernels as for another card. The simulator then holds them to its shared memory."""
    driver = executor_of(device).driver
    card = replace(driver.gpu, multiprocessors=multiprocessors)
    with pytest.MonkeyPatch.context() as patch, forced(device), ExitStack() as stack:
        if architecture:
            shared_bytes = SHARED_KIB[architecture] << 10
            card = replace(card, architecture=architecture, shared_bytes=shared_bytes)
            if targets.is_simulated(device):
                from tests import cuda_sim

                stack.enter_context(cuda_sim.configured(compute_capability=architecture))
        patch.setattr(driver, "gpu", card)
        yield


def skip_unless_it_runs(device, architecture):
    """A real card cannot run the kernels of a newer one, or of one with more shared memory."""
    gpu = executor_of(device).driver.gpu
    if gpu.architecture < architecture or gpu.shared_bytes < SHARED_KIB[architecture] << 10:
        pytest.skip(f"this GPU cannot run the kernels of sm_{architecture}")


def planned(device, build, architecture=90, multiprocessors=MULTIPROCESSORS):
    with as_card(device, architecture, multiprocessors):
        return launches_of(device, build)
