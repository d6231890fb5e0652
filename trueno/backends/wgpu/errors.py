"""wgpu's errors as trueno's."""

from collections.abc import Iterator
from contextlib import contextmanager

import wgpu

from trueno.core.errors import DeviceError, OutOfMemoryError, TruenoError


def is_loss(error: Exception) -> bool:
    return "device is lost" in str(error)


@contextmanager
def device_errors(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except TruenoError:
        raise
    except (wgpu.GPUError, RuntimeError) as error:
        if is_loss(error):
            raise DeviceError(
                f"{name} was lost, with all that was on it: its driver was reset, or it was "
                "unplugged or destroyed. Close it, and open a device again"
            ) from None
        cause = " ".join(str(error).split())
        full = isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in cause
        kind = OutOfMemoryError if full else DeviceError
        raise kind(f"{name} failed while {action}: {cause}") from None
