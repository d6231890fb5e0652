"""The native CPU backend beside its peers, on the same cores and in turns.

    python -m benchmarks.cpu [MODEL.gguf ...] [--shapes qwen2.5-1.5b] [--only SECTION,...]

The peer for models is llama-cpp-python, built for this processor:
`CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python`.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trueno
from trueno.backends.cpu.kernels.part import driver_of
from trueno.backends.cpu.llvm.code import LINE_BYTES, Code
from trueno.bench.models import RATE, joint_rate, prompt_name, sequences_name
from trueno.bench.plan import ModelFile, generated_model
from trueno.bench.report import Engine, Figure, Skipped
from trueno.bench.timing import seconds_of
from trueno.llm.model import engine_of
from trueno.quant.random import random_weights
from trueno.runtime.executor import executor_of
from trueno.runtime.program import plan_of
from trueno.runtime.recorder import Recorder

SECTIONS = ("gemv", "models", "depth", "start", "networks", "jit")
_PROMPT, _DECODED, _SEQUENCES = 256, 32, 8
_DEPTH, _BATCH = 2000, 512
_MATRIX, _ROTATION_BYTES = (8960, 1536), 2**29
#: Long enough for a peer's threads to stop spinning. OpenBLAS's go on for over 0.1 s.
_PAUSE = 0.25

Trial = Callable[[], float]
rng = np.random.default_rng(0)


def in_turns(samples: int, *trials: Trial) -> list[float]:
    """The median of each, after a warm-up. Taking turns shares out the machine's moods."""

    def rested(trial: Trial) -> float:
        time.sleep(_PAUSE)
        return trial()

    rounds = [[rested(trial) for trial in trials] for _ in range(samples + 1)]
    return [statistics.median(values[1:]) for values in zip(*rounds, strict=True)]


def threads_of(device: trueno.Device) -> int:
    return driver_of(executor_of(device)).pool.threads


def gemv(device: trueno.Device, samples: int) -> Iterator[Figure]:
    """Over far more matrices than the caches hold, against the best plain read of those bytes."""
    for dtype in ("q4_k", "q6_k", "q4_0", "q5_0", "q8_0", "f16"):
        weights = random_weights(rng, dtype, _MATRIX)
        buffers = [device.upload(weights) for _ in range(_ROTATION_BYTES // weights.nbytes)]
        g = trueno.ComputeGraph()
        for n, buffer in enumerate(buffers):
            x = g.constant(rng.standard_normal((1, _MATRIX[1])))
            g.output(str(n), g.mul_mat(x, g.constant(buffer)))
        plan = plan_of(device.compile(g))
        reads = (_plain_read(buffers, n) for n in (0, 1024, 4096))
        works = [_replay(device, plan.recordings[0].value), *reads]
        own, *plain = in_turns(samples, *(partial(seconds_of, work) for work in works))
        gigabytes = len(buffers) * weights.nbytes / 1e9
        figure = Engine.of(device).figure("gemv", dtype, "weights read", gigabytes / own, "GB/s")
        yield figure.against(gigabytes / min(plain), "a plain read")


def _plain_read(buffers: Sequence[trueno.Buffer], ahead: int) -> Callable[[], object]:
    executor, piece = executor_of(buffers[0].device), 2**14
    driver, recorder = driver_of(executor), Recorder(executor)
    code = Code("read", driver.processor)
    words = code.variable(0, "i32", LINE_BYTES // 4)
    for task in code.tasks():
        for at in code.range(task * piece, (task + 1) * piece, LINE_BYTES):
            if ahead:
                (code.buffer("x", "i8") + at + ahead).prefetch()
            words.value += (code.buffer("x", "i8") + at).of("i32").load(LINE_BYTES // 4)
    code.buffer("out", "i32")[0] = words.value.sum()
    kernel, out = code.finish(), executor.device.upload([0], "i32")
    for buffer in buffers:
        recorder.launch(kernel, buffer.nbytes // piece, {"x": buffer, "out": out}, {})
    recording = driver.record(recorder.launches, [driver.compile(kernel)] * len(buffers))
    return _replay(executor.device, recording)


def _replay(device: trueno.Device, recording: object) -> Callable[[], object]:
    """The launches alone, with nothing read back."""
    executor = executor_of(device)
    return partial(executor.worker.call, executor.driver.submit, recording)


class _LlamaCpp:
    """Through its C functions, with no sampling and no text, which only favours it."""

    def __init__(self, path: Path, threads: int, sequences: int, tokens_each: int) -> None:
        import llama_cpp as c

        self._c, self._quiet = c, c.llama_log_callback(lambda *_: None)
        c.llama_log_set(self._quiet, None)
        c.llama_backend_init()
        self.engine = Engine(f"llama-cpp-python {c.__version__}", f"{threads} threads")
        self._model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
        self._batch, self.contexts = c.llama_batch_init(_BATCH, 0, 1), []
        for flash_attention in (0, 1):
            settings = c.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = sequences * tokens_each, sequences
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = flash_attention
            self.contexts.append(c.llama_init_from_model(self._model, settings))

    def prompt_rate(self, context: Any, tokens: int = _PROMPT) -> float:
        rows = [(0, position) for position in range(tokens)]
        return self._rate(context, [rows[at : at + _BATCH] for at in range(0, tokens, _BATCH)])

    def further_rate(self, context: Any) -> float:
        """Of decoding after what the context holds."""
        end = self._c.llama_memory_seq_pos_max(self._c.llama_get_memory(context), 0) + 1
        return self._rate(context, [[(0, end + n)] for n in range(_DECODED)], afresh=False)

    def decode_rate(self, sequences: int, context: Any) -> float:
        steps = [[(n, position) for n in range(sequences)] for position in range(_DECODED)]
        return self._rate(context, steps)

    def close(self) -> None:
        for context in self.contexts:
            self._c.llama_free(context)
        self._c.llama_model_free(self._model)

    def _rate(
        self, context: Any, steps: Sequence[Sequence[tuple[int, int]]], afresh: bool = True
    ) -> float:
        c, batch, seconds = self._c, self._batch, 0.0
        if afresh:
            c.llama_memory_clear(c.llama_get_memory(context), False)
        for rows in steps:
            batch.n_tokens, last = len(rows), rows[-1][1]
            for n, (sequence, position) in enumerate(rows):
                batch.token[n], batch.pos[n], batch.n_seq_id[n] = rng.integers(256), position, 1
                batch.seq_id[n][0], batch.logits[n] = sequence, position == last
            started = time.perf_counter()
            if c.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            c.llama_synchronize(context)
            seconds += time.perf_counter() - started
        return sum(map(len, steps)) / seconds


def models(device: trueno.Device, file: ModelFile, samples: int) -> Iterator[Figure | Skipped]:
    """Through `generate` and `stream`, against the better of the peer's two ways to attend."""
    try:
        peer = _LlamaCpp(file.path, threads_of(device), _SEQUENCES, _PROMPT)
    except ImportError:
        peer = None
        yield Skipped("llama.cpp", "llama-cpp-python is not installed")
    with trueno.llm.load(file.path, device) as model:

        def new_prompt(tokens: int) -> Any:
            return rng.integers(model.tokenizer.vocab_size, size=tokens).tolist()

        def prompt_rate() -> float:
            return _PROMPT / seconds_of(
                partial(model.generate_sync, new_prompt(_PROMPT), max_tokens=1)
            )

        async def arrivals() -> list[float]:
            pieces = model.stream(new_prompt(1), max_tokens=_DECODED + 1, ignore_eos=True)
            return [time.perf_counter() async for _ in pieces]

        async def decode_rate(sequences: int) -> float:
            return joint_rate(await asyncio.gather(*(arrivals() for _ in range(sequences))))

        cases: list[tuple[str, Trial, Any]] = [
            (
                sequences_name(n),
                lambda n=n: asyncio.run(decode_rate(n)),  # type: ignore[misc]
                peer and partial(peer.decode_rate, n),
            )
            for n in (1, _SEQUENCES)
        ]
        for name, own, theirs in [
            *cases,
            (prompt_name(_PROMPT), prompt_rate, peer and peer.prompt_rate),
        ]:
            rivals = [partial(theirs, context) for context in peer.contexts] if peer else []
            rate, *others = in_turns(samples, own, *rivals)
            figure = Engine.of(device).figure("models", file.name, name, rate, RATE)
            yield figure.against(max(others), peer.engine.name) if peer else figure
    if peer:
        peer.close()


def depth(device: trueno.Device, file: ModelFile, samples: int) -> Iterator[Figure]:
    """A long prompt, once on each side, and then decoding after it."""
    peer = _LlamaCpp(file.path, threads_of(device), 1, _DEPTH + (samples + 1) * _DECODED)
    figure = partial(Engine.of(device).figure, "depth", file.name, unit=RATE)
    with trueno.llm.load(file.path, device, warm=True) as model:
        prompt = rng.integers(256, size=_DEPTH).tolist()
        rate = _DEPTH / seconds_of(partial(model.generate_sync, prompt, max_tokens=1))
        theirs = max(peer.prompt_rate(context, _DEPTH) for context in peer.contexts)
        yield figure(prompt_name(_DEPTH), rate).against(theirs, peer.engine.name)

        def decode_rate() -> float:
            pieces = model.stream_sync(prompt, max_tokens=_DECODED + 1, ignore_eos=True)
            return joint_rate([[time.perf_counter() for _ in pieces]])

        rivals = (partial(peer.further_rate, context) for context in peer.contexts)
        rate, *others = in_turns(samples, decode_rate, *rivals)
        yield figure("decoding after it", rate).against(max(others), peer.engine.name)
    peer.close()


def start(device: trueno.Device, file: ModelFile) -> Iterator[Figure]:
    """`trueno run` in a new process: first with nothing compiled, and then again."""
    figure = partial(Engine.of(device).figure, "start", file.name)
    with trueno.llm.load(file.path, device) as model:
        allowed = 1.2 * file.path.stat().st_size + engine_of(model).runner.state.nbytes + 250e6
    command = [sys.executable, "-m", "trueno", "run", str(file.path), "--max-tokens", "16", "-p"]
    with tempfile.TemporaryDirectory() as folder:

        def run(prompt: str) -> tuple[float, float]:
            started, settings = time.perf_counter(), os.environ | {"TRUENO_CACHE": folder}
            with subprocess.Popen(
                [*command, prompt], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=settings
            ) as process:
                assert process.stdout and process.stdout.read(1), "it printed nothing"
                seconds = time.perf_counter() - started
                status = Path(f"/proc/{process.pid}/status").read_text("utf-8")
            return seconds, 1024 * float(status.split("VmHWM:")[1].split()[0])

        question = "What is the capital of France?"
        yield figure("first token, cold", run(question)[0], "s")
        yield figure("first token", statistics.median(run(question)[0] for _ in range(3)), "s")
        peak = run(question * 16)[1]
    yield figure("peak memory", peak / 1e6, "MB").against(
        allowed / 1e6, "1.2 files + pool + 250 MB"
    )


def networks(device: trueno.Device, samples: int) -> Iterator[Figure]:
    from benchmarks.onnx_runtime import workloads
    from tests.onnx.real import onnx_runtime

    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads_of(device)
    for workload in workloads():
        net = trueno.onnx.load(workload.source, device)
        session = runtime.InferenceSession(workload.source, options, ["CPUExecutionProvider"])
        inputs = workload.inputs(net.inputs)
        works = partial(net.run_sync, inputs), partial(session.run, None, inputs)
        own, theirs = in_turns(samples, *(partial(_milliseconds, work) for work in works))
        figure = Engine.of(device).figure("networks", workload.subject(inputs), "a run", own, "ms")
        yield figure.against(theirs, f"ONNX Runtime {runtime.__version__}")


def _milliseconds(work: Callable[[], object]) -> float:
    return 1e3 * statistics.median(seconds_of(work) for _ in range(5))


def _nearest(queries: Any, points: Any) -> Any:
    distances = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    return np.argsort(distances, axis=1)[:, :5]


def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


def _standardized(x: Any) -> Any:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


def _laplacian(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def _density(x: Any, y: Any) -> Any:
    return np.exp(-0.5 * (x[:, None] - y) ** 2).mean(1)


def jit(device: trueno.Device, samples: int) -> Iterator[Figure]:
    """From host arrays to host arrays, as a caller sees it."""
    square = (2048, 2048)
    cases: list[tuple[Callable[..., Any], Any]] = [
        (_nearest, [(256, 64), (20_000, 64)]),
        *((function, [square]) for function in (_gelu, _standardized, _laplacian)),
        (_density, [2048, 2048]),
    ]
    for function, shapes in cases:
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        works = (partial(f, *arrays) for f in (trueno.jit(function, device=device), function))
        own, theirs = in_turns(samples, *(partial(_milliseconds, work) for work in works))
        name = function.__name__.strip("_")
        yield Engine.of(device).figure("jit", name, "a call", own, "ms").against(theirs, "NumPy")


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("model", nargs="*", type=Path, help="GGUF files (default: SmolLM2-135M)")
    parser.add_argument("--shapes", nargs="+", default=[], help="models with random weights")
    parser.add_argument("--only", default=",".join(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--samples", type=int, default=5)
    arguments = parser.parse_args(argv)
    if unknown := set(sections := arguments.only.split(",")) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")

    def files() -> list[ModelFile]:
        from tests.support.models import real_model

        real = ("smol-q4_k_m", "smolwide-q4_k_m") * (not arguments.model and not arguments.shapes)
        paths = [*arguments.model, *map(real_model, real)]
        return [*(ModelFile(x.stem, x) for x in paths), *map(generated_model, arguments.shapes)]

    with trueno.open_device("cpu") as device:
        print(f"{Engine.of(device).measured_on}, {threads_of(device)} threads")
        samples = arguments.samples
        measures: dict[str, Callable[[], Iterator[Figure | Skipped]]] = {
            "gemv": partial(gemv, device, samples),
            "models": lambda: (x for file in files() for x in models(device, file, samples)),
            "depth": lambda: (x for file in files() for x in depth(device, file, samples)),
            "start": lambda: (x for file in files() for x in start(device, file)),
            "networks": partial(networks, device, samples),
            "jit": partial(jit, device, samples),
        }
        for section in sections:
            for figure in measures[section]():
                print(figure, flush=True)


if __name__ == "__main__":
    main()
