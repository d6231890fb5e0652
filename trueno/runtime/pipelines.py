"""`PipelineCache`: compiled kernels, kept for reuse."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from trueno.runtime.memory import Held


class PipelineCache:
    """Compiles each kernel once for each device, however many batches use it."""

    def __init__(self) -> None:
        self._by_device: WeakKeyDictionary[object, dict[Hashable, Held]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return sum(map(len, list(self._by_device.values())))

    def __repr__(self) -> str:
        return f"PipelineCache({len(self)} pipelines)"


def pipelines_for(cache: PipelineCache, device: object) -> dict[Hashable, Held]:
    return cache._by_device.setdefault(device, {})
