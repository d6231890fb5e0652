"""A program that writes, beside each WGSL file named, the SPIR-V that wgpu gives to Vulkan.

Lavapipe writes what it is given into the folder MESA_SPIRV_DUMP_PATH.
"""

import os
import sys
from pathlib import Path

import wgpu

from trueno.backends.wgpu.pipeline import builtin_module

if __name__ == "__main__":
    dumps = Path(os.environ["MESA_SPIRV_DUMP_PATH"])
    adapters = wgpu.gpu.enumerate_adapters_sync()
    adapter = next(each for each in adapters if each.info["backend_type"] == "Vulkan")
    device = adapter.request_device_sync(
        required_features=["subgroup"], required_limits=dict(adapter.limits)
    )
    for own in dumps.iterdir():
        own.unlink()
    for path in map(Path, sys.argv[1:]):
        module = builtin_module(device, path.stem, path.read_text("utf-8"))
        device.create_compute_pipeline(layout="auto", compute={"module": module})
        (dump,) = dumps.iterdir()
        dump.rename(path.with_suffix(".spv"))
