"""What wgpu offers on each platform, for a device to be opened under here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """The defaults are WebGPU's."""

    storage_buffers: int = 8
    shared_bytes: int = 16384
    threads: int = 256
    uniform_bytes: int = 65536
    buffer_bytes: int = 256 << 20
    #: wgpu's names.
    features: tuple[str, ...] = ("timestamp-query",)
    has_int8_dot: bool = True

    def request_device(self, adapter):
        limits = {
            "max-storage-buffers-per-shader-stage": self.storage_buffers,
            "max-uniform-buffers-per-shader-stage": 12,
            "max-compute-workgroup-storage-size": self.shared_bytes,
            "max-compute-invocations-per-workgroup": self.threads,
            "max-compute-workgroup-size-x": self.threads,
            "max-uniform-buffer-binding-size": self.uniform_bytes,
            "max-buffer-size": self.buffer_bytes,
        }
        return adapter.request_device_sync(
            required_features=sorted(adapter.features.intersection(self.features)),
            required_limits={name: min(most, adapter.limits[name]) for name, most in limits.items()}
            | {"min-uniform-buffer-offset-alignment": 256},
        )


_LARGE = {"shared_bytes": 32768, "threads": 1024, "buffer_bytes": 2**31 - 1}
PROFILES = {
    "webgpu": Profile(),
    "apple": Profile(**_LARGE, features=("timestamp-query", "subgroup")),
    # FXC has none of the optional paths.
    "directx": Profile(**_LARGE, storage_buffers=64, has_int8_dot=False),
    # The least that Vulkan allows a uniform, and a driver that gets dot products wrong.
    "old-integrated": Profile(
        uniform_bytes=16384, buffer_bytes=128 << 20, features=(), has_int8_dot=False
    ),
}
