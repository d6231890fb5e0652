"""The current llama.cpp's converters, chat templates and vocabularies.

`scripts/install-tools` puts its source into the cache. The programs that `llama_cpp.py` runs are
an older build.
"""

import atexit
import hashlib
import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import CACHE

_CONVERTED = CACHE / "converted"
_WORKER = Path(__file__).with_name("conversion_worker.py")


def source() -> Path:
    """The root of the source. Its absence fails the test: a skip would hide it."""
    folder = CACHE / "llama.cpp-source"
    if not (folder / ".installed").exists():
        pytest.fail(f"{folder} is missing: run scripts/test, which installs it", pytrace=False)
    return folder


def chat_template(name: str) -> str:
    """A real model's template, by a name such as "Qwen3.5-4B"."""
    return (source() / "models/templates" / f"{name}.jinja").read_text("utf-8")


def chat_template_names() -> list[str]:
    return sorted(path.stem for path in (source() / "models/templates").glob("*.jinja"))


def vocabulary(name: str) -> Path:
    """A GGUF file that holds a real vocabulary and no weights, by a name such as "qwen2"."""
    return source() / "models" / f"ggml-vocab-{name}.gguf"


def convert(folder: Path, *flags: object, script: str = "convert_hf_to_gguf.py") -> Path:
    """The float32 GGUF file that the converter writes for `folder`. It is cached: don't change it.

    A vocabulary that the converter does not know, such as the tests' small one, passes for Qwen2's.
    """
    version = (source() / ".installed").read_text("utf-8")
    key = [version, _WORKER.read_text("utf-8"), script, *map(_content_of, (folder, *flags))]
    path = _CONVERTED / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.gguf"
    _CONVERTED.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=_CONVERTED) as scratch:
                out = Path(scratch, "model.gguf")
                _run(script, folder, "--outtype", "f32", "--outfile", out, *flags)
                next(Path(scratch).glob("*.gguf")).replace(path)  # Some flags add a prefix.
    return path


def _content_of(argument: object) -> object:
    """A folder counts by its files, since each test run saves them under another name."""
    if not isinstance(argument, Path):
        return str(argument)
    files = sorted(path for path in argument.rglob("*") if path.is_file())
    return {
        path.relative_to(argument).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
        if path.suffix != ".gguf"
    }


def _run(script: str, *arguments: object) -> None:
    worker = _worker()
    command = [str(part) for part in (source() / script, *arguments)]
    print(json.dumps(command), file=worker.stdin, flush=True)
    answer = json.loads(worker.stdout.readline())
    if answer["status"]:
        pytest.fail(f"{' '.join(command)} failed:\n{answer['log'][-3000:]}", pytrace=False)


@cache
def _worker() -> subprocess.Popen:
    """The converter brings its own `gguf` package, so it cannot run in this process."""
    command = [sys.executable, "-P", _WORKER, source()]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.communicate)
    return worker
