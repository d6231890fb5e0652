"""Collects the WGSL that reaches wgpu."""

import hashlib
from contextlib import contextmanager
from unittest.mock import patch

from tests.support import targets
from trueno.backends.wgpu import WgpuDriver, pipeline


@contextmanager
def collecting():
    """Yields a dict that fills with the built-in shaders compiled, by names like "gemv-1f3a9c"."""
    sources, create = {}, pipeline.builtin_module

    def record(device, name, source):
        module = create(device, name, source)
        digest = hashlib.sha256(source.encode()).hexdigest()[:6]
        sources[f"{name.replace('/', '-')}-{digest}"] = source
        return module

    with patch.object(pipeline, "builtin_module", record):
        yield sources


def without_running():
    """Kernels are compiled and bound, but not dispatched, which is when lavapipe is slow."""
    submit = WgpuDriver.submit
    return patch.object(
        WgpuDriver, "submit", lambda self, _=None, *a, **k: submit(self, None, *a, **k)
    )


def wgsl_of(work, profile="webgpu", **settings):
    """The shaders that `work(device)` compiles, on a new device with the tiles of a real GPU."""
    with targets.open_profile(profile, **settings) as device, collecting() as sources:
        work(device)
    return sources
