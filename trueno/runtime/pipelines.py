"""`PipelineCache`: compiled kernels, kept for reuse."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeAlias
from weakref import WeakKeyDictionary

from trueno.runtime.memory import Held

#: For each device. The one that was used longest ago makes way, but lasts while a program has it.
KEPT_PIPELINES = 1024
Pipelines: TypeAlias = OrderedDict[Hashable, Held]


class PipelineCache:
    """Compiles each kernel once for each device, however many batches use it."""

    def __init__(self) -> None:
        self._by_device: WeakKeyDictionary[object, Pipelines] = WeakKeyDictionary()

    def __len__(self) -> int:
        return sum(map(len, list(self._by_device.values())))

    def __repr__(self) -> str:
        return f"PipelineCache({len(self)} pipelines)"


def pipelines_for(cache: PipelineCache, device: object) -> Pipelines:
    return cache._by_device.setdefault(device, OrderedDict())
