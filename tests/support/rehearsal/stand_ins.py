"""What each Python process of a rehearsal does as it starts. It loads no GPU package by itself,
since tests check that importing trueno loads none."""

import os
import sys
from importlib.machinery import PathFinder


def install():
    # The script drops every variable that begins with TRUENO_.
    os.environ["TRUENO_TEST_CACHE"] = os.environ["REHEARSAL_TEST_CACHE"]
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    def find_spec(self, name, path, target=None):
        if name in ("cupy", "cuda.bindings.driver", "cuda.bindings.runtime"):
            _plug_in_the_simulator()
        if name != "wgpu":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_disguise(wgpu):
            execute(wgpu)
            _disguise_software_adapters(wgpu)

        spec.loader.exec_module = execute_and_disguise
        return spec


def _plug_in_the_simulator():
    from tests import cuda_sim

    cuda_sim.install()


def _disguise_software_adapters(wgpu):
    real_info = wgpu.GPUAdapter.info.fget

    def info(adapter):
        found = real_info(adapter)
        if found["backend_type"] == "Vulkan":
            found.update(device="a stand-in for a GPU", adapter_type="DiscreteGPU")
        return found

    wgpu.GPUAdapter.info = property(info)
