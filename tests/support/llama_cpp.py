"""llama.cpp's programs, as an independent oracle."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
import pytest

from tests.support import LLAMA_CPP


def program(name: str) -> Path:
    """The path of a llama.cpp program. Its absence fails the test: a skip would hide it."""
    found = shutil.which(name, path=LLAMA_CPP / "bin") or shutil.which(name)
    if found is None:
        pytest.fail(
            f"{name} is neither in {LLAMA_CPP / 'bin'} nor on PATH: run scripts/test, which "
            "installs it, or put a build of llama.cpp on PATH",
            pytrace=False,
        )
    return Path(found)


def run(name: str, *arguments: object) -> str:
    """Run a llama.cpp program and return its standard output."""
    command = [str(part) for part in (program(name), *arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        log = done.stderr.decode(errors="replace")[-2000:]
        pytest.fail(f"{' '.join(command)} exited with {done.returncode}:\n{log}", pytrace=False)
    return done.stdout.decode(errors="replace")


def tokenize(model: Path, text: str, *, special: bool = True, bos: bool = True) -> list[int]:
    """The ids of `text`. By default control tokens count, and BOS leads if the file asks."""
    flags = ["--ids", "--no-escape"]
    flags += [] if special else ["--no-parse-special"]
    flags += [] if bos else ["--no-bos"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "text.txt")
        source.write_bytes(text.encode())
        printed = run("llama-tokenize", "-m", model, "-f", source, *flags)
    ids: list[int] = json.loads(printed.splitlines()[-1])
    return ids


def logits(model: Path, text: str) -> tuple[list[int], npt.NDArray[np.float32]]:
    """The ids of `text` (2,048 at most) and their (tokens, vocabulary) logits, on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        source, results = Path(folder, "text.txt"), Path(folder, "results.gguf")
        source.write_bytes(text.encode() + b"\n")  # The program drops one final newline.
        flags = ["-c", "2048", "-dev", "none", "--no-escape"]
        run("llama-results", "-m", model, "-f", source, "-o", results, *flags)
        tensors = {t.name: np.array(t.data) for t in gguf.GGUFReader(results).tensors}
    ids = tensors["tokens"].ravel().tolist()
    return ids, tensors["logits"].reshape(len(ids), -1)
