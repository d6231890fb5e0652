"""The kernel that reads a buffer and does nothing else, in a few patterns of access."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.graph.custom import CustomOp
from trueno.kernels.templates import Shader
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of


class Pattern(NamedTuple):
    #: Whether neighbouring threads read neighbouring bytes, or each a run of its own.
    adjacent: bool
    threads: int
    #: The 16-byte loads of each thread.
    loads: int
    #: Parts of a thread's share that it walks side by side. Only a CPU's prefetcher cares.
    streams: int = 1

    def op(self, device: Device) -> CustomOp:
        """Each thread's sum of its words. Their count must fill whole workgroups."""
        sources: dict[str, Any] = {"numpy": self._sums}
        if (language := executor_of(device).driver.language) not in sources:
            defines = {"ADJACENT": self.adjacent, "LOADS": self.loads, "STREAMS": self.streams}
            shader = Shader.of("read_all", self.threads, **defines)
            sources[language] = shader.source(language)
        return CustomOp(
            "read_all",
            inputs=("x",),
            shape=lambda x: (x[0] // (4 * self.loads),),
            dtype="i32",
            threads=self.threads,
            **sources,
        )

    def _sums(self, x: NDArray[np.int32]) -> NDArray[np.int32]:
        if self.adjacent:
            x = x.reshape(-1, self.loads, self.threads, 4).swapaxes(1, 2)
        sums: NDArray[np.int32] = x.reshape(-1, 4 * self.loads).sum(1, np.int32)
        return sums


#: GPUs want adjacent loads from many threads, and CPUs long runs from few.
PATTERNS = (
    Pattern(adjacent=True, threads=256, loads=16),
    Pattern(adjacent=True, threads=128, loads=64),
    Pattern(adjacent=True, threads=32, loads=256),
    Pattern(adjacent=False, threads=64, loads=64),
    Pattern(adjacent=False, threads=32, loads=512),
    Pattern(adjacent=False, threads=32, loads=512, streams=4),
)
