"""Networks and array functions as a service uses them, on the CPU and in turns with their peers.

    python -m benchmarks.serving [--only SECTION,...]

`shapes` sends MiniLM requests of shapes that neither side has seen. `speech` decodes with Whisper,
whose cache grows in each step. `arrays` calls functions of one NumPy operation.
"""

import os
import runpy
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import trueno
from benchmarks.cpu import in_turns, threads_of
from tests.onnx.real import onnx_runtime, real_network
from trueno.bench.report import Engine, Figure
from trueno.bench.timing import seconds_of

_REQUESTS, _TOKENS = 40, 40
#: <|startoftranscript|><|en|><|transcribe|><|notimestamps|>
_WHISPER_PROMPT = [50258, 50259, 50359, 50363]
_MATRIX, _VECTOR, _LONG = (2000, 2000), (2000,), (2_000_000,)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "a @ x": (lambda a, x: a @ x, _MATRIX, _VECTOR),
    "x @ a": (lambda a, x: x @ a, _MATRIX, _VECTOR),
    "a.T @ x": (lambda a, x: a.T @ x, _MATRIX, _VECTOR),
    "x @ y": (lambda x, y: x @ y, _LONG, _LONG),
    "a + b": (lambda a, b: a + b, _MATRIX, _MATRIX),
    "a.sum(0)": (lambda a: a.sum(0), _MATRIX),
    "a.sum(1)": (lambda a: a.sum(1), _MATRIX),
    "a.max()": (lambda a: a.max(), _MATRIX),
    "x.cumsum()": (lambda x: x.cumsum(), _LONG),
    "np.sort(x)": (lambda x: np.sort(x), (500_000,)),
    "np.argsort(x)": (lambda x: np.argsort(x), (500_000,)),
}
rng = np.random.default_rng(0)


class _Session:
    """ONNX Runtime with all its optimizations, called as a network is."""

    def __init__(self, path: str, threads: int) -> None:
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        self.name = f"ONNX Runtime {runtime.__version__}"
        self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.outputs = self._session.get_outputs()

    def run_sync(self, inputs: dict[str, Any], on_device: object = False) -> dict[str, Any]:
        results = self._session.run(None, {name: np.asarray(x) for name, x in inputs.items()})
        return {output.name: x for output, x in zip(self.outputs, results, strict=True)}


def _requests() -> Iterator[dict[str, Any]]:
    """Of 1 to 4 texts of 8 to 128 tokens. No shape comes twice."""
    shapes = [(texts, tokens) for texts in range(1, 5) for tokens in range(8, 129)]
    for shape in rng.permutation(shapes):
        ids = rng.integers(1000, 30_000, shape)
        yield {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}


def _mean_milliseconds(network: Any, requests: Iterator[dict[str, Any]]) -> float:
    chosen = list(islice(requests, _REQUESTS))
    return 1e3 * seconds_of(lambda: [network.run_sync(x) for x in chosen]) / len(chosen)


def shapes(device: trueno.Device, samples: int) -> Iterator[Figure]:
    for name in ("minilm", "minilm-int8"):
        path, requests = real_network(name), list(_requests())
        figure, before = (
            partial(Engine.of(device).figure, "shapes", name),
            device.stats.bytes_in_use,
        )
        with trueno.onnx.load(path, device) as network:
            network.run_sync({key: x[:1, :8] for key, x in requests[0].items()})
            megabytes = (device.stats.bytes_in_use - before) / 1e6
            yield figure("memory", megabytes, "MB").against(os.path.getsize(path) / 1e6, "its file")
            peer = _Session(path, threads_of(device))
            trials = (partial(_mean_milliseconds, x, iter(requests)) for x in (network, peer))
            own, theirs = in_turns(min(samples, len(requests) // _REQUESTS - 1), *trials)
            yield figure("a request of a new shape", own, "ms").against(theirs, peer.name)


def speech(device: trueno.Device, samples: int) -> Iterator[Figure]:
    """The example's own loop, on noise in the place of what the encoder gives."""
    decode = runpy.run_path(str(Path(__file__).parents[1] / "examples/transcribe.py"))["decode"]
    path, audio = real_network("whisper-decoder"), rng.standard_normal((1, 1500, 384), np.float32)
    network, peer = trueno.onnx.load(path, device), _Session(path, threads_of(device))
    found = {}

    def token_milliseconds(decoder: Any, heard: object) -> float:
        tokens = decode(decoder, heard, _WHISPER_PROMPT)
        first, started = next(tokens), time.perf_counter()
        found[decoder] = [first, *islice(tokens, _TOKENS)]
        return 1e3 * (time.perf_counter() - started) / _TOKENS

    own, theirs = in_turns(
        samples,
        partial(token_milliseconds, network, device.upload(audio)),
        partial(token_milliseconds, peer, audio),
    )
    if found[network] != found[peer]:
        raise RuntimeError("the two runtimes give different tokens")
    figure = Engine.of(device).figure("speech", "whisper-tiny", "a token", own, "ms")
    yield figure.against(theirs, peer.name)


def _call_milliseconds(function: Callable[..., object], arrays: Sequence[Any]) -> float:
    return 1e3 * statistics.median(seconds_of(partial(function, *arrays)) for _ in range(15))


def arrays(device: trueno.Device, samples: int) -> Iterator[Figure]:
    for dtype in (np.float32, np.float64):
        for name, (function, *sizes) in _FUNCTIONS.items():
            given = [rng.standard_normal(size).astype(dtype) for size in sizes]
            sides = trueno.jit(function, device=device), function
            own, theirs = in_turns(samples, *(partial(_call_milliseconds, f, given) for f in sides))
            figure = Engine.of(device).figure("arrays", name, dtype.__name__, own, "ms")
            yield figure.against(theirs, "NumPy")


def main(argv: Sequence[str] | None = None) -> None:
    sections = {section.__name__: section for section in (shapes, speech, arrays)}
    parser = ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", default=",".join(sections), help=", ".join(sections))
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args(argv)
    if unknown := set(chosen := arguments.only.split(",")) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}")
    with trueno.open_device("cpu") as device:
        print(f"{Engine.of(device).measured_on}, {threads_of(device)} threads")
        for name in chosen:
            for figure in sections[name](device, arguments.samples):
                print(figure, flush=True)


if __name__ == "__main__":
    main()
