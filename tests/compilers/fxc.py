"""A program for Windows' Python: compiles each HLSL file named with FXC, as wgpu calls it.

Its arguments are the library, the seconds to allow for a file, and the files. It prints a line of
JSON for each, and ends at the first that takes too long.
"""

import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

_ENABLE_STRICTNESS = 1 << 11


def contents(blob):
    if not blob:
        return b""
    methods = ctypes.cast(blob, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    call = ctypes.WINFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
    return ctypes.string_at(call(methods[3])(blob), call(methods[4])(blob))


def errors(library, source):
    code, messages = ctypes.c_void_p(), ctypes.c_void_p()
    status = library.D3DCompile(
        *(source, ctypes.c_size_t(len(source)), b"hlsl", None, None, b"main", b"cs_5_1"),
        *(_ENABLE_STRICTNESS, 0, ctypes.byref(code), ctypes.byref(messages)),
    )
    said = contents(messages).rstrip(b"\0").decode(errors="replace")
    return "" if status >= 0 else said or f"D3DCompile returned {status}"


if __name__ == "__main__":
    fxc, limit = ctypes.WinDLL(sys.argv[1]), float(sys.argv[2])
    for path in sys.argv[3:]:
        started, seconds = time.process_time(), 0.0
        job = ThreadPoolExecutor(1).submit(errors, fxc, Path(path).read_bytes())
        while not job.done() and seconds < limit:
            wait([job], 0.2)
            seconds = time.process_time() - started
        found = job.result() if job.done() else f"it takes over {limit:g} s to compile"
        print(json.dumps({"errors": found, "seconds": seconds}), flush=True)
        if not job.done():
            os._exit(0)
