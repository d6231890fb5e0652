"""Tint, which is Chrome's WGSL front end, and naga's writers for DirectX and Metal."""

import re
import shutil
from dataclasses import dataclass

from tests.compilers.tools import HERE, as_files, installed, json_lines, run
from tests.support import CACHE

NODE = CACHE / "node"
# This build of naga clears shared memory, which wgpu-native does not ask for.
_CLEARING = re.compile(
    r"    if \(\w+ == 0\) \{\n(?: +\w+ = \(.*\)0;\n)+    \}\n    GroupMemoryBarrier.*\n"
)


@dataclass(frozen=True)
class Translation:
    #: Each front end's errors, or nothing.
    tint: str
    naga: str
    hlsl: str
    msl: str


def translate(sources):
    node = shutil.which("node", path=NODE / "bin") or shutil.which("node") or NODE / "bin/node"
    installed(NODE / "node_modules")
    with as_files(sources, ".wgsl") as paths:
        printed = run(installed(node), HERE / "front_ends.mjs", NODE, *paths)
    found = json_lines(printed)
    return [Translation(**each | {"hlsl": _CLEARING.sub("", each["hlsl"])}) for each in found]
