"""The launches that the CUDA dispatcher chooses for full-sized work, without memory or a run."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support.plans import launches_of
from trueno.runtime.executor import executor_of

MULTIPROCESSORS = 132


@contextmanager
def as_card(device, architecture=None, multiprocessors=MULTIPROCESSORS):
    """Choose kernels as for another card."""
    gpu = executor_of(device).driver.gpu
    other = replace(gpu, architecture=architecture or gpu.architecture)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            executor_of(device).driver, "gpu", replace(other, multiprocessors=multiprocessors)
        )
        yield


def planned(device, build, architecture=90, multiprocessors=MULTIPROCESSORS):
    with as_card(device, architecture, multiprocessors):
        return launches_of(device, build)
