"""Tint, which is Chrome's WGSL front end, and naga's writer for Metal."""

import shutil
from dataclasses import dataclass

from tests.compilers.tools import HERE, as_files, installed, json_lines, run
from tests.support import CACHE

NODE = CACHE / "node"


@dataclass(frozen=True)
class Translation:
    #: Each front end's errors, or nothing.
    tint: str
    naga: str
    msl: str


def translate(sources):
    node = shutil.which("node", path=NODE / "bin") or shutil.which("node") or NODE / "bin/node"
    installed(NODE / "node_modules")
    with as_files(sources, ".wgsl") as paths:
        printed = run(installed(node), HERE / "front_ends.mjs", NODE, *paths)
    return [Translation(**each) for each in json_lines(printed)]
