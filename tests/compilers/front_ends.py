"""Tint, which is Chrome's WGSL front end, and naga's writer for Metal."""

from dataclasses import dataclass

from tests.compilers.tools import HERE, NEW_LAVAPIPE, as_files, installed, json_lines, run
from tests.support import CACHE

_NODE = CACHE / "node"


@dataclass(frozen=True)
class Translation:
    #: Each front end's errors, or nothing.
    tint: str
    naga: str
    msl: str


def translate(sources, shared_bytes):
    installed(_NODE / "node_modules")
    with as_files(sources, ".wgsl") as paths:
        printed = run(
            installed(_NODE / "bin/node"),
            HERE / "front_ends.mjs",
            _NODE,
            shared_bytes,
            *paths,
            VK_DRIVER_FILES=installed(NEW_LAVAPIPE),
        )
    return [Translation(**each) for each in json_lines(printed)]
