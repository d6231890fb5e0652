"""How much memory an adapter has, which wgpu does not tell. The API beneath it does."""

import ctypes
import struct
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import count
from typing import Any, NamedTuple

Info = Mapping[str, Any]

_DEVICE_LOCAL = 1
_MOST_DEVICES = 64
_VULKAN_1_1 = 1 << 22 | 1 << 12
_INSTANCE_CREATE_INFO, _MEMORY_PROPERTIES_2, _MEMORY_BUDGET = 1, 1_000_059_006, 1_000_237_000
#: In VkPhysicalDeviceMemoryProperties2, the heaps follow a header and 32 memory types.
_HEAPS_AT = 16 + 260

_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_ADAPTER_3 = uuid.UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
#: Places in the tables of methods of IUnknown, IDXGIFactory1 and IDXGIAdapter3.
_QUERY_INTERFACE, _RELEASE, _ENUM_ADAPTERS_1, _GET_DESC, _QUERY_VIDEO_MEMORY = 0, 2, 12, 8, 14
#: In DXGI_ADAPTER_DESC, the ids follow a name of 128 wide characters.
_IDS_AT = 256


class AdapterMemory(NamedTuple):
    total: int
    #: What this process could still take without making the system page memory out.
    free: int


def adapter_memory(info: Info, twin: int = 0) -> AdapterMemory | None:
    """As of now. Cards of one model have the same `info`, and `twin` counts those before it."""
    ask = _BY_API.get(info["backend_type"], _vulkan_memory)
    try:
        alike = list(ask(info))
    except (OSError, AttributeError):  # The library is absent, or too old to have the call.
        return None
    return alike[twin] if twin < len(alike) else None


def _vulkan_memory(info: Info) -> Iterator[AdapterMemory]:
    vulkan, cards = _vulkan_cards()
    for card in cards:
        properties = (c_uint64 * 256)()
        vulkan.vkGetPhysicalDeviceProperties(card, properties)
        if struct.unpack_from("II", properties, 8) != (info["vendor_id"], info["device_id"]):
            continue
        # After its header come a budget for each of 16 heaps, and then this process's use of each.
        # A driver without VK_EXT_memory_budget leaves them 0.
        budget = (c_uint64 * 34)(_MEMORY_BUDGET)
        answer = (c_uint64 * 128)(_MEMORY_PROPERTIES_2, ctypes.addressof(budget))
        vulkan.vkGetPhysicalDeviceMemoryProperties2(card, answer)
        heap_count, *fields = struct.unpack_from("=I" + "QI4x" * 16, answer, _HEAPS_AT)
        sizes, flags = fields[0::2], fields[1::2]
        heaps = [
            AdapterMemory(sizes[n], max((budget[2 + n] or sizes[n]) - budget[18 + n], 0))
            for n in range(heap_count)
        ]
        if info["adapter_type"] == "IntegratedGPU":
            # All of its heaps are the host's memory, and the one called local may be tiny.
            yield AdapterMemory(sum(x.total for x in heaps), sum(x.free for x in heaps))
        else:
            # A smaller local heap is the window through which the host sees the largest.
            yield max(heap for n, heap in enumerate(heaps) if flags[n] & _DEVICE_LOCAL)


@cache
def _vulkan_cards() -> tuple[ctypes.CDLL, list[c_void_p]]:
    """The instance lasts as long as the process, since making one takes a while."""
    vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application = (c_uint32 * 12)(*[0] * 11, _VULKAN_1_1)
    wanted = (c_uint64 * 8)(_INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
    instance, found, cards = c_void_p(), c_uint32(_MOST_DEVICES), (c_void_p * _MOST_DEVICES)()
    if (
        vulkan.vkCreateInstance(wanted, None, byref(instance)) < 0
        or vulkan.vkEnumeratePhysicalDevices(instance, byref(found), cards) < 0
    ):
        return vulkan, []
    return vulkan, [c_void_p(card) for card in cards[: found.value]]


def _metal_memory(info: Info) -> Iterator[AdapterMemory]:
    """Metal lets a process allocate past its working set, and fails only when the work runs."""
    metal = ctypes.CDLL("/System/Library/Frameworks/Metal.framework/Metal")
    runtime = ctypes.CDLL("/usr/lib/libobjc.A.dylib")
    metal.MTLCopyAllDevices.restype = runtime.sel_registerName.restype = c_void_p

    def send(result: Any, target: int, message: bytes, *numbers: int) -> Any:
        # On Arm, objc_msgSend must be called with the method's exact prototype.
        prototype = ctypes.CFUNCTYPE(result, c_void_p, c_void_p, *[c_uint64] * len(numbers))
        selector = runtime.sel_registerName(message)
        return prototype(("objc_msgSend", runtime))(target, selector, *numbers)

    devices = metal.MTLCopyAllDevices()
    try:
        for index in range(send(c_uint64, devices, b"count")):
            device = send(c_void_p, devices, b"objectAtIndex:", index)
            name = send(c_char_p, send(c_void_p, device, b"name"), b"UTF8String")
            if name.decode() == info["device"]:
                total = send(c_uint64, device, b"recommendedMaxWorkingSetSize")
                used = send(c_uint64, device, b"currentAllocatedSize")
                yield AdapterMemory(total, max(total - used, 0))
    finally:
        send(None, devices, b"release")


def _directx_memory(info: Info) -> Iterator[AdapterMemory]:
    """Past its budget, Windows moves a process's memory to the host, and work slows to a crawl."""
    factory = c_void_p()
    if ctypes.CDLL("dxgi.dll").CreateDXGIFactory1(_FACTORY_1, byref(factory)) < 0:
        return
    for index in count():
        first, adapter = c_void_p(), c_void_p()
        if _com(factory, _ENUM_ADAPTERS_1, index, byref(first)) < 0:
            break
        has_budget = _com(first, _QUERY_INTERFACE, _ADAPTER_3, byref(adapter)) >= 0
        _com(first, _RELEASE)
        if not has_budget:
            continue
        description, memory = (c_uint64 * 64)(), (c_uint64 * 4)()
        _com(adapter, _GET_DESC, description)
        _com(adapter, _QUERY_VIDEO_MEMORY, 0, 0, memory)
        _com(adapter, _RELEASE)
        vendor, model, dedicated = struct.unpack_from("=II8xQ", description, _IDS_AT)
        budget, used = memory[:2]
        if budget and (vendor, model) == (info["vendor_id"], info["device_id"]):
            yield AdapterMemory(max(dedicated, budget), max(budget - used, 0))
    _com(factory, _RELEASE)


def _com(instance: c_void_p, method: int, *arguments: Any) -> int:
    """Call a method of a COM object, which starts with the address of its table of methods."""
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[c_void_p] * (1 + len(arguments)))
    return int(prototype(table[method])(instance, *arguments))


_BY_API: dict[str, Callable[[Info], Iterator[AdapterMemory]]] = {
    "Metal": _metal_memory,
    "D3D12": _directx_memory,
}
