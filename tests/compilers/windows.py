"""Windows' builds of Python, NumPy and wgpu, and Microsoft's FXC, under Wine."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.compilers.tools import HERE, ROOT, as_files, installed, json_lines, run
from tests.support import CACHE

_WINDOWS = CACHE / "windows"
_WINE = Path("/usr/lib/wine")


@dataclass(frozen=True)
class Verdict:
    errors: str
    #: Of one core.
    seconds: float


def run_python(*arguments, **variables):
    with _display() as display, _prefix() as prefix:
        return run(
            *(installed(_WINE / "wine64"), installed(_WINDOWS / "python/python.exe"), *arguments),
            DISPLAY=display,
            WINEPREFIX=prefix,
            WINEDEBUG="-all",
            VKD3D_DEBUG="none",
            VKD3D_SHADER_DEBUG="none",
            # No dialogs, which would wait for ever, and Microsoft's libraries in place of Wine's.
            WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;d3dcompiler_47,ucrtbase=n,b",
            PYTHONPATH=f"Z:{_WINDOWS / 'packages'};Z:{ROOT}",
            **variables,
        )


def compile_with_fxc(sources, seconds):
    """A `Verdict` for each WGSL text. One that takes over `seconds` is given up."""
    installed(_WINDOWS / "python/d3dcompiler_47.dll")  # Or else Wine's own would stand in.
    found = []
    with as_files(sources, ".wgsl") as paths:
        while left := paths[len(found) :]:
            printed = run_python(HERE / "fxc.py", seconds, *left)
            assert json_lines(printed), printed
            found += json_lines(printed)
    return [Verdict(**each) for each in found]


@contextmanager
def _display():
    """Wine offers no adapter without one."""
    command = [installed("/usr/bin/Xvfb"), "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()


@contextmanager
def _prefix():
    """A Windows of its own, which shares the installed one's files."""
    with tempfile.TemporaryDirectory() as folder:
        for entry in installed(_WINDOWS / "prefix").iterdir():
            if entry.is_dir():
                Path(folder, entry.name).symlink_to(entry)
            else:
                shutil.copy(entry, folder)
        try:
            yield folder
        finally:
            subprocess.run([_WINE / "wineserver64", "--kill"], env={"WINEPREFIX": folder})
