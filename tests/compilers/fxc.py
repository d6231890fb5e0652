"""A program for Windows' Python: makes a DirectX 12 pipeline from each WGSL file named.

That takes it through wgpu's own HLSL writer and FXC. The first argument is the seconds to allow
for a file. It prints a line of JSON for each, and ends at the first that takes too long.
"""

import json
import logging
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import wgpu

from trueno.backends.wgpu.pipeline import builtin_module


class Hlsl(logging.Handler):
    """Keeps the HLSL that wgpu last logged."""

    lines = ()

    def emit(self, record):
        if record.getMessage().startswith("Naga generated shader"):
            self.lines = record.getMessage().split("\n")

    def quoted_in(self, errors):
        return re.sub(
            r"\S*\((\d+),[-\d]+\)", lambda at: f"`{self.lines[int(at[1])].strip()}`", errors
        )


def errors(device, source):
    try:
        module = builtin_module(device, "shader", source)
        device.create_compute_pipeline(layout="auto", compute={"module": module})
    except wgpu.GPUError as error:
        return " ".join(str(error).split())
    return ""


if __name__ == "__main__":
    adapters = wgpu.gpu.enumerate_adapters_sync()
    adapter = next(each for each in adapters if each.info["backend_type"] == "D3D12")
    device = adapter.request_device_sync(required_limits=dict(adapter.limits))
    limit, hlsl = float(sys.argv[1]), Hlsl()
    wgpu.logger.addHandler(hlsl)
    wgpu.logger.setLevel("DEBUG")
    for path in sys.argv[2:]:
        started, seconds = time.process_time(), 0.0
        job = ThreadPoolExecutor(1).submit(errors, device, Path(path).read_text("utf-8"))
        while not job.done() and seconds < limit:
            wait([job], 0.2)
            seconds = time.process_time() - started
        found = hlsl.quoted_in(job.result()) if job.done() else f"it takes over {limit:g} s"
        print(json.dumps({"errors": found, "seconds": seconds}), flush=True)
        if not job.done():
            break
    os._exit(0)
