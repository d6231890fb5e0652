"""Collects the WGSL that reaches wgpu."""

import hashlib
from contextlib import contextmanager
from unittest.mock import patch

from wgpu.backends.wgpu_native import GPUDevice

from tests.support import targets


@contextmanager
def collecting():
    """Yields a dict that fills with each shader compiled, by names such as "gemv-1f3a9c"."""
    sources, create = {}, GPUDevice.create_shader_module

    def record(device, *, label="", code):
        module = create(device, label=label, code=code)
        sources[f"{label}-{hashlib.sha256(code.encode()).hexdigest()[:6]}"] = code
        return module

    with patch.object(GPUDevice, "create_shader_module", record):
        yield sources


def wgsl_of(work, **settings):
    """The shaders that `work(device)` compiles, on a new device with the tiles of a real GPU."""
    with targets.open_target("vulkan-gpu-tiles", **settings) as device, collecting() as sources:
        work(device)
    return sources
