"""A program that makes a compute pipeline on RADV's null device from each SPIR-V file named.

wgpu cannot open that device, so these are Vulkan's own calls. RADV prints what it compiled.
"""

import ctypes
import struct
import sys
from pathlib import Path

SEPARATOR = "=== next shader ==="
_DECORATE, _BINDING, _VARIABLE = 71, 33, 59
#: Vulkan's descriptor type for each of SPIR-V's storage classes: uniform and storage buffers.
_DESCRIPTORS = {2: 6, 12: 7}
_COMPUTE = 0x20
_alive = []


def pointer(data):
    _alive.append(ctypes.create_string_buffer(data, len(data) + 8))
    return ctypes.addressof(_alive[-1])


def record(layout, *fields):
    """The address of a C struct."""
    return pointer(struct.pack(f"@{layout}", *fields))


def create(vulkan, function, *arguments):
    made = ctypes.c_void_p()
    status = getattr(vulkan, function)(*map(ctypes.c_void_p, arguments), ctypes.byref(made))
    if status < 0:
        sys.exit(f"{function} returned {status}")
    return made.value


def bindings(spirv):
    words, at = memoryview(spirv).cast("I"), 5
    numbers, classes = {}, {}
    while at < len(words):
        opcode = words[at] & 0xFFFF
        if opcode == _DECORATE and words[at + 2] == _BINDING:
            numbers[words[at + 1]] = words[at + 3]
        elif opcode == _VARIABLE:
            classes[words[at + 2]] = words[at + 3]
        at += words[at] >> 16
    return [(number, _DESCRIPTORS[classes[name]]) for name, number in numbers.items()]


def open_device(vulkan):
    application = record("IPPIPII", 0, 0, 0, 0, 0, 0, 1 << 22 | 3 << 12)
    instance = create(
        vulkan, "vkCreateInstance", record("IPIPIPIP", 1, 0, 0, application, 0, 0, 0, 0), 0
    )
    physical = create(vulkan, "vkEnumeratePhysicalDevices", instance, record("I", 1))
    queue = record("IPIIIP", 2, 0, 0, 0, 1, record("f", 1.0))
    robust_access = pointer(struct.pack("@55I", 1, *[0] * 54))  # As wgpu asks.
    wanted = record("IPIIPIPIPP", 3, 0, 0, 1, queue, 0, 0, 0, 0, robust_access)
    return create(vulkan, "vkCreateDevice", physical, wanted, 0)


def compile_pipeline(vulkan, device, spirv):
    entries = [struct.pack("@IIIIP", n, kind, 1, _COMPUTE, 0) for n, kind in bindings(spirv)]
    wanted = record("IPIIP", 32, 0, 0, len(entries), pointer(b"".join(entries)))
    group = create(vulkan, "vkCreateDescriptorSetLayout", device, wanted, 0)
    wanted = record("IPIIPIP", 30, 0, 0, 1, record("P", group), 0, 0)
    layout = create(vulkan, "vkCreatePipelineLayout", device, wanted, 0)
    wanted = record("IPINP", 16, 0, 0, len(spirv), pointer(spirv))
    module = create(vulkan, "vkCreateShaderModule", device, wanted, 0)
    stage = (18, 0, 0, _COMPUTE, module, pointer(b"main"), 0)
    wanted = record("IPI0P" + "IPIIPPP" + "PPi", 29, 0, 0, *stage, layout, 0, 0)
    create(vulkan, "vkCreateComputePipelines", device, 0, 1, wanted, 0)


if __name__ == "__main__":
    library = ctypes.CDLL("libvulkan.so.1")
    opened = open_device(library)
    for path in sys.argv[1:]:
        ctypes.CDLL(None).fflush(None)
        print(SEPARATOR, flush=True)
        compile_pipeline(library, opened, Path(path).read_bytes())
