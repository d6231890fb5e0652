"""The same work on each backend, side by side."""

from collections.abc import Iterator, Sequence

from trueno.backends.selection import open_device
from trueno.bench import kernels, models, overheads
from trueno.bench.plan import Plan
from trueno.bench.report import Figure, Skipped
from trueno.core.config import Config
from trueno.core.errors import DeviceError
from trueno.runtime.device import Device

SECTIONS = (*kernels.SECTIONS, *overheads.SECTIONS, *models.SECTIONS)


def open_devices(config: Config) -> list[Device]:
    """One for each GPU backend that fits. Next to a real GPU, a software one is left out."""
    if config.backend != "auto":
        return [open_device(config)]
    devices, failures = [], []
    for backend in ("wgpu", "cuda"):
        try:
            devices.append(open_device(config, backend=backend))
        except DeviceError as error:
            failures.append(str(error))
    if not devices:
        raise DeviceError("; ".join(failures))
    return [device for device in devices if not device.info.is_software] or devices


def measure(devices: Sequence[Device], plan: Plan) -> Iterator[Figure | Skipped]:
    for group in (kernels, overheads, models):
        if plan.wants(*group.SECTIONS):
            for device in devices:
                yield from group.measure(device, plan)
