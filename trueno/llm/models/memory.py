"""The memory that a model needs, in the words that `inspect` and `load` both use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trueno.core.errors import OutOfMemoryError
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of


@dataclass(frozen=True)
class Need:
    """In bytes. `state` is the least that holds one sequence of `context` tokens."""

    weights: int
    state: int
    context: int

    def __str__(self) -> str:
        return (
            f"{_size(self.weights + self.state)} at a context of {self.context:,} tokens "
            f"({_size(self.weights)} of weights, {_size(self.state)} of cache)"
        )


@contextmanager
def fitting(
    need: Need, device: Device, advice: str = "use a smaller context or quantization"
) -> Iterator[None]:
    """Around loading. If the device does not tell its size, only running out of memory does."""

    def refusal(cause: object) -> OutOfMemoryError:
        return OutOfMemoryError(f"the model needs {need}, but {cause}; {advice}")

    total = executor_of(device).limits.memory_bytes
    if total is not None and need.weights + need.state > (
        free := total - device.stats.bytes_in_use
    ):
        raise refusal(f"{device.info.name} has {_size(free)} free")
    try:
        yield
    except OutOfMemoryError as error:
        raise refusal(error) from None


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
