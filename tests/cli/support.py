import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import trueno

ROOT = Path(__file__).resolve().parents[2]
ON_CPU = ("--backend", "cpu")
ENDLESS = ("--ignore-eos", "--max-tokens", "4000")
PATIENCE = 120


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def user(text):
    return {"role": "user", "content": text}


def library_answer(path, prompt, **options):
    with trueno.open_device("cpu") as device, trueno.llm.load(path, device) as model:
        return model.generate_sync(prompt, **options).text


@contextmanager
def started(*arguments, variables=None, **streams):
    """`python -m trueno` in a process of its own, which is gone when the block ends."""
    process = subprocess.Popen(
        [sys.executable, "-m", "trueno", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (variables or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
    )
    with process:
        try:
            yield process
        finally:
            process.kill()
