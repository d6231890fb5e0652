"""Host memory, each time in a fresh process, and the time to load a large vocabulary."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import trueno
from trueno.bench.plan import ModelFile, Plan
from trueno.bench.report import Engine, Figure, Skipped, or_skipped
from trueno.bench.timing import seconds_of, warm_median
from trueno.core.errors import DeviceError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.synthetic import SHAPES, write_random_model
from trueno.llm.text.tokenizer import Tokenizer

MODEL_SECTIONS = ("memory", "growth")
SECTIONS = (*MODEL_SECTIONS, "vocabulary")
GROWTH_TOKENS = 1000
_WARM_TOKENS = 32


def measure(devices: Sequence[trueno.Device], plan: Plan) -> Iterator[Figure | Skipped]:
    for device in devices if plan.wants(*MODEL_SECTIONS) else ():
        for file in plan.models:
            yield from or_skipped(f"memory of {file.name}", _memory(device, file, plan))
    if plan.wants("vocabulary"):
        yield _vocabulary(plan)


def _memory(device: trueno.Device, file: ModelFile, plan: Plan) -> Iterator[Figure]:
    def figure(section: str, name: str, nbytes: int) -> Figure:
        return Engine.of(device).figure(section, file.name, name, nbytes / 1e6, "MB")

    tokens = GROWTH_TOKENS if plan.wants("growth") and file is plan.models[0] else 0
    if not tokens and not plan.wants("memory"):
        return
    job = json.dumps(
        {"path": str(file.path.resolve()), "config": asdict(device.config), "tokens": tokens}
    )
    command, root = [sys.executable, "-m", __name__, job], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    found = json.loads(done.stdout)
    if plan.wants("memory"):
        budget = 2.5 * file.path.stat().st_size / 1e6 + 400
        peak = figure("memory", "peak host memory", found["peak"])
        yield peak.against(budget, f"the budget of {budget:,.0f}")
    for side in ("host", "device") if tokens else ():
        yield figure("growth", f"{side} memory gained over {tokens:,} tokens", found[side])


def _vocabulary(plan: Plan) -> Figure:
    size = SHAPES["qwen2.5-1.5b"].vocab_size
    shape = replace(SHAPES["tiny"], vocab_size=size)
    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(Path(folder, "model.gguf"), shape, tied=True)

        def load() -> None:
            Tokenizer.from_metadata(GgufFile.open(path).metadata).encode("a first text")

        seconds = warm_median(lambda: seconds_of(load), plan.scale.samples)
    engine = Engine("trueno", f"the host, with {os.cpu_count()} CPU cores")
    return engine.figure("vocabulary", f"{size:,}-token vocabulary", "load", seconds, "s")


def resident_bytes(field: str) -> int:
    """From Linux's /proc, since the peak in `getrusage` starts at that of the parent process."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def _probe(path: str, config: dict, tokens: int) -> dict[str, int]:
    with trueno.open_device(**config) as device, trueno.llm.load(path, device) as model:
        model.generate_sync(list(range(64)), max_tokens=_WARM_TOKENS, ignore_eos=True)
        host, held = resident_bytes("VmRSS"), device.stats.bytes_in_use
        model.generate_sync([1], max_tokens=tokens, ignore_eos=True)
        return {
            "peak": resident_bytes("VmHWM"),
            "host": resident_bytes("VmRSS") - host,
            "device": device.stats.bytes_in_use - held,
        }


if __name__ == "__main__":
    print(json.dumps(_probe(**json.loads(sys.argv[1]))))
