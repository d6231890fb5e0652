"""Runs the programs that scripts/test-platforms installs. One that is missing fails the test."""

import json
import os
import platform
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import LLAMA_CPP

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
NEW_LAVAPIPE = LLAMA_CPP / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"


def installed(path):
    if not Path(path).exists():
        pytest.fail(f"{path} is missing: scripts/test-platforms installs it", pytrace=False)
    return path


def run(*command, **variables):
    """What a command prints, on stdout and stderr."""
    command = [str(part) for part in command]
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        input=b"",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    printed = done.stdout.decode(errors="replace").replace("\r\n", "\n")
    if done.returncode:
        pytest.fail(f"{command[:3]} gave {done.returncode}:\n{printed[-4000:]}", pytrace=False)
    return printed


def json_lines(printed):
    return [json.loads(line) for line in printed.split("\n") if line.startswith("{")]


@contextmanager
def as_files(sources, suffix):
    """A temporary file for each text."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}{suffix}") for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source, "utf-8")
        yield paths
