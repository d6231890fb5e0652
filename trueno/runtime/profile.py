"""`Profile`: the time and the bytes of each launch of a program."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from trueno.core.files import atomic_path
from trueno.core.tables import aligned
from trueno.runtime.driver import DeviceInfo, Launch


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    #: The node that the launch serves, with all that was fused into it.
    label: str
    seconds: float
    #: The size of its operands, each counted once. What it reads from a KV cache is left out.
    nbytes: int

    @property
    def gb_per_s(self) -> float:
        return self.nbytes / self.seconds / 1e9 if self.seconds > 0 else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    device: DeviceInfo
    launches: tuple[KernelTime, ...]

    @classmethod
    def of(cls, device: DeviceInfo, launches: Sequence[Launch], seconds: Sequence[float]) -> Self:
        pairs = zip(launches, seconds, strict=True)
        return cls(device, tuple(KernelTime(x.kernel.name, x.label, s, x.nbytes) for x, s in pairs))

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    def table(self) -> str:
        """A row for each kind of launch, slowest first."""
        kinds = defaultdict(list)
        for launch in self.launches:
            kinds[launch.kernel, launch.label].append(launch)
        rows = [("kernel", "node", "calls", "ms", "share", "MB", "GB/s")]
        for names, kind in sorted(kinds.items(), key=lambda k: -sum(x.seconds for x in k[1])):
            total = KernelTime(*names, sum(x.seconds for x in kind), sum(x.nbytes for x in kind))
            share = total.seconds / self.seconds if self.seconds else 0
            ms, mb, rate = total.seconds * 1e3, total.nbytes / 1e6, total.gb_per_s
            rows.append(
                (*names, str(len(kind)), f"{ms:.3f}", f"{share:.0%}", f"{mb:.2f}", f"{rate:.2f}")
            )
        title = f"{len(self.launches)} launches, {self.seconds * 1e3:.3f} ms on {self.device}"
        return f"{title}\n{aligned(rows, text_columns=2)}"

    def chrome_trace(self) -> dict[str, Any]:
        """The launches end to end, for Perfetto or chrome://tracing."""
        starts = accumulate((launch.seconds for launch in self.launches), initial=0.0)
        events = [
            {
                "name": launch.kernel,
                "cat": launch.label,
                "ph": "X",
                "ts": start * 1e6,
                "dur": launch.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {"node": launch.label, "bytes": launch.nbytes, "GB/s": launch.gb_per_s},
            }
            for launch, start in zip(self.launches, starts, strict=False)
        ]
        return {"traceEvents": events, "otherData": {"device": str(self.device)}}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        with atomic_path(Path(path)) as partial:
            partial.write_text(json.dumps(self.chrome_trace()), "utf-8")

    def __repr__(self) -> str:
        return self.table()
