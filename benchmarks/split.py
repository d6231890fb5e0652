"""What it costs to cut a model between devices, measured with two CPU devices.

    python -m benchmarks.split [MODEL.gguf ...] [--shapes qwen2.5-1.5b,mixture]

Both devices use the same cores, so whatever the split model loses is the price of its cuts. The
peak of host memory is taken in a fresh process, whose first device drops what is written to it.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import trueno
from benchmarks.cpu import in_turns
from benchmarks.resources import resident_bytes
from trueno.backends.selection import DeviceChain
from trueno.llm.inspection import inspect
from trueno.llm.model import Model
from trueno.llm.synthetic import write_random_model
from trueno.runtime.executor import executor_of

_DECODED, _CONTEXT = 48, 1024
#: About how much of the model the first device gets.
_FIRST_SHARE = 0.6


def decoding_rate(model: Model) -> float:
    pieces = model.stream_sync([1], max_tokens=_DECODED + 1, ignore_eos=True, temperature=0)
    next(pieces)
    started, before = time.perf_counter(), model.stats.generated_tokens
    for _ in pieces:
        pass
    return (model.stats.generated_tokens - before) / (time.perf_counter() - started)


def two_cpus(path: Path) -> list[trueno.Device]:
    second, report = trueno.open_device("cpu"), inspect(path, _CONTEXT)
    assert report.placer and report.need, report.problems
    (whole,) = report.placer(DeviceChain.of(second)).layout().placement.shares
    limit = int(_FIRST_SHARE * (whole.weights + report.need.state)) + whole.temporaries
    return [trueno.open_device("cpu", memory_limit=limit), second]


def compare(path: Path, samples: int) -> None:
    whole = trueno.llm.load(path, trueno.open_device("cpu"), context=_CONTEXT)
    split = trueno.llm.load(path, two_cpus(path), context=_CONTEXT)
    with whole, split:
        one, two = in_turns(samples, partial(decoding_rate, whole), partial(decoding_rate, split))
        print(f"{path.name}\n{split.placement}")
    print(f"decoding: {one:.1f} tokens/s on one device, {two:.1f} on two: {two / one:.3f}x")


def print_peak(path: Path) -> None:
    """A GPU's share is not in the host's memory, and nor are pages that nothing writes."""
    first, _ = devices = two_cpus(path)
    driver = executor_of(first).driver
    driver.write_weights = lambda handle, weights: 0  # type: ignore[method-assign]
    with trueno.llm.load(path, devices, context=_CONTEXT) as model:
        model.generate_sync([1] * 64, max_tokens=8, ignore_eos=True)
        share = model.placement.shares[-1]
    held = share.weights + share.state
    peak = resident_bytes("VmHWM")
    print(
        f"peak host memory: {peak / 1e6:,.0f} MB for a share of {held / 1e6:,.0f} MB; "
        f"the budget is {1.1 * held / 1e6 + 500:,.0f} MB\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.split", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--shapes", default="qwen2.5-1.5b,mixture", help="used without a model")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--peak", action="store_true", help="only the memory, in this process")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        shapes = arguments.shapes.split(",")
        generated = (write_random_model(Path(folder) / f"{x}.gguf", x) for x in shapes)
        for path in arguments.models or generated:
            if arguments.peak:
                print_peak(path)
            else:
                compare(path, arguments.samples)
                sys.stdout.flush()
                subprocess.run([sys.executable, "-m", __spec__.name, "--peak", path], check=True)


if __name__ == "__main__":
    main()
