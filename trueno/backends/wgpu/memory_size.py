"""How much memory an adapter has, which wgpu does not tell."""

import ctypes
import struct
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from trueno.core.host import host_memory_bytes

_DEVICE_LOCAL = 1
_MOST_DEVICES = 64
# In VkPhysicalDeviceMemoryProperties, the heaps follow 32 memory types.
_HEAPS_AT = 260


def memory_bytes(adapter_info: Mapping[str, Any]) -> int | None:
    if adapter_info["adapter_type"] in ("IntegratedGPU", "CPU"):
        return host_memory_bytes()
    return vulkan_heaps().get((adapter_info["vendor_id"], adapter_info["device_id"]))


@cache
def vulkan_heaps() -> dict[tuple[int, int], int]:
    """The largest heap on each card that Vulkan sees, by the ids of its vendor and model."""
    try:
        vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return {}
    instance, wanted = ctypes.c_void_p(), (ctypes.c_uint64 * 8)(1)  # An empty VkInstanceCreateInfo.
    if vulkan.vkCreateInstance(wanted, None, ctypes.byref(instance)) < 0:
        return {}
    try:
        count, cards = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), cards) < 0:
            return {}
        found = sorted(_describe(vulkan, ctypes.c_void_p(card)) for card in cards[: count.value])
        # One model may come in two sizes, and then the smaller is the safe answer.
        return dict(reversed(found))
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _describe(vulkan: ctypes.CDLL, card: ctypes.c_void_p) -> tuple[tuple[int, int], int]:
    answer = (ctypes.c_uint64 * 256)()
    vulkan.vkGetPhysicalDeviceProperties(card, answer)
    vendor, model = struct.unpack_from("II", answer, 8)
    vulkan.vkGetPhysicalDeviceMemoryProperties(card, answer)
    count, *heaps = struct.unpack_from("=I" + "QI4x" * 16, answer, _HEAPS_AT)
    sizes = [heaps[2 * i] for i in range(count) if heaps[2 * i + 1] & _DEVICE_LOCAL]
    return (vendor, model), max(sizes)
