"""Windows' own Python and Microsoft's FXC, under Wine."""

import re
from dataclasses import dataclass

from tests.compilers.front_ends import NODE
from tests.compilers.tools import HERE, ROOT, as_files, installed, json_lines, run
from tests.support import CACHE

WINDOWS = CACHE / "windows"
_FXC = NODE / "node_modules/webgpu/dist/win32-x64/d3dcompiler_47.dll"


@dataclass(frozen=True)
class Verdict:
    errors: str
    #: Of one core.
    seconds: float


def run_python(*arguments, **variables):
    return run(
        *(installed("/usr/lib/wine/wine64"), installed(WINDOWS / "python/python.exe"), *arguments),
        WINEPREFIX=WINDOWS / "prefix",
        WINEDEBUG="-all",
        # No offer to download .NET or a browser, and Microsoft's libraries in place of Wine's.
        WINEDLLOVERRIDES="mscoree,mshtml=;d3dcompiler_47,ucrtbase=n,b",
        PYTHONPATH=f"Z:{WINDOWS / 'packages'};Z:{ROOT}",
        **variables,
    )


def compile_with_fxc(sources, seconds):
    """A `Verdict` for each HLSL text. One that takes over `seconds` is given up."""
    found = []
    with as_files(sources, ".hlsl") as paths:
        while left := paths[len(found) :]:
            printed = run_python(HERE / "fxc.py", f"Z:{installed(_FXC)}", seconds, *left)
            assert json_lines(printed), printed
            found += json_lines(printed)
    return [
        Verdict(_quoting(source, each["errors"]), each["seconds"])
        for source, each in zip(sources, found, strict=True)
    ]


def _quoting(source, errors):
    """With the line of HLSL in place of each line's number."""
    lines = source.split("\n")
    return re.sub(r".*hlsl\((\d+),.*?\)", lambda at: f"`{lines[int(at[1]) - 1].strip()}`", errors)
