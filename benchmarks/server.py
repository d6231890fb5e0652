"""Drives `trueno serve` and llama-server with one client, on the same adapter and file."""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import NamedTuple

import trueno
from benchmarks import llama_cpp
from trueno.bench.report import Engine, Figure, Report, Skipped
from trueno.cli import options
from trueno.cli.console import exit_status, note
from trueno.core.errors import DeviceError, TruenoError
from trueno.llm.sources import resolve_model

_HOST = "127.0.0.1"
_CONTEXT = 256
_START_SECONDS = 900
_GREEDY = {"temperature": 0, "ignore_eos": True}


class Answer(NamedTuple):
    first_token_at: float
    tokens: int


#: Answers a prompt with so many tokens.
Ask = Callable[[str, int], Answer]


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    add("--clients", type=int, nargs="+", default=[1, 8], metavar="N", help="default: 1 8")
    add("--tokens", type=int, default=64, metavar="N", help="in each answer (default: 64)")
    add("--samples", type=int, default=3, metavar="N", help="after a warm-up (default: 3)")
    add("--no-peers", action="store_true", help="leave out llama-server")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    options.add_quantize_option(parser)
    options.add_device_options(parser)
    return exit_status(partial(_run, parser.parse_args(argv)))


def _run(arguments: Namespace) -> int:
    if not arguments.no_peers:
        llama_cpp.share_software_adapter()
    path, most = resolve_model(arguments.model, arguments.quantize, True), max(arguments.clients)
    with trueno.open_device(options.configuration(arguments)) as device, ExitStack() as stack:
        report, measured_on = Report.on([device]), Engine.of(device).measured_on
        model = trueno.llm.load(path, device, context=_CONTEXT, max_sequences=most, warm=True)
        command = [sys.executable, "-m", "trueno", "serve", path, "--context", _CONTEXT]
        # Left to itself, the server would take the CPU over a software adapter.
        command += ["--backend", device.info.backend, "--adapter", device.info.index]
        command += ["--config", arguments.config] if arguments.config else []
        ours = _serving([*command, "--max-sequences", most], os.environ)
        library, server = Engine.of(device), Engine("trueno serve", measured_on)
        asks = {library: partial(_ask_library, model), server: stack.enter_context(ours)}
        if not arguments.no_peers:
            try:
                found = llama_cpp.Peer(device)
                command = [llama_cpp.program("llama-server"), "-m", path, *found.placement]
                theirs = _serving([*command, "-np", most, "-c", most * _CONTEXT], found.environment)
                asks[Engine("llama-server", measured_on)] = stack.enter_context(theirs)
            except TruenoError as error:
                report.add(Skipped("llama-server", str(error)))
        for clients in arguments.clients:
            medians = _measure(asks, clients, arguments.tokens, arguments.samples)
            for figure in _figures(path.stem, clients, medians, server):
                report.add(figure)
    if arguments.json:
        arguments.json.write_text(report.json(), "utf-8")
    print(report.table())
    return 0


def _measure(
    asks: Mapping[Engine, Ask], clients: int, tokens: int, samples: int
) -> dict[Engine, list[float]]:
    """Each one's median seconds to a first token, and tokens/s. They take turns, against drift."""
    rounds, numbers = defaultdict(list), count(1000 * clients)
    with ThreadPoolExecutor(clients) as pool:
        for sample in range(1 + samples):
            # No two prompts start alike, so neither side finds one in its cache.
            prompts = [f"{next(numbers)}: Once upon a time there was" for _ in range(clients)]
            for engine, ask in asks.items():
                started = time.perf_counter()
                answers = list(pool.map(ask, prompts, [tokens if sample else 4] * clients))
                rate = sum(answer.tokens for answer in answers) / (time.perf_counter() - started)
                wait = statistics.median(answer.first_token_at for answer in answers) - started
                if sample:
                    rounds[engine].append((wait, rate))
                    note(f"{engine.name}, {clients} at once: {wait:.3f} s, {rate:.1f} tokens/s")
    return {
        engine: [statistics.median(values) for values in zip(*found, strict=True)]
        for engine, found in rounds.items()
    }


def _figures(
    subject: str, clients: int, medians: Mapping[Engine, list[float]], server: Engine
) -> Iterator[Figure]:
    who = f"{clients} client{'s' * (clients > 1)}"
    for engine, (wait, rate) in medians.items():
        yield engine.figure("server", subject, f"{who}, first token", 1000 * wait, "ms")
        yield engine.figure("server", subject, who, rate, "tokens/s")
    for engine, (_, rate) in medians.items():
        if engine != server:
            name = f"{who} / {engine.name}"
            yield server.figure("ratios", subject, name, medians[server][1] / rate, "x")


def _ask_library(model: trueno.llm.Model, prompt: str, tokens: int) -> Answer:
    times = [time.perf_counter() for _ in model.stream_sync(prompt, max_tokens=tokens, **_GREEDY)]
    return Answer(times[0], len(times))


def _ask_server(port: int, prompt: str, tokens: int) -> Answer:
    request = {"prompt": prompt, "max_tokens": tokens, "stream": True, **_GREEDY}
    request["stream_options"] = {"include_usage": True}
    with closing(HTTPConnection(_HOST, port, timeout=_START_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(request), headers)
        lines = connection.getresponse()
        events = [(time.perf_counter(), line[6:]) for line in lines if line.startswith(b"data: {")]
    if not events or not (usage := json.loads(events[-1][1]).get("usage")):
        raise DeviceError(f"the server's answer, with status {lines.status}, did not finish")
    return Answer(events[0][0], usage["completion_tokens"])


@contextmanager
def _serving(command: Sequence[object], environment: Mapping[str, str]) -> Iterator[Ask]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", _HOST, "--port", str(port)]
    variables = {name: value for name, value in environment.items() if "API_KEY" not in name}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last_words = log.read()[-300:].decode(errors="replace")
                    raise DeviceError(f"{words[0]} did not start: {last_words}")
                time.sleep(0.2)
            yield partial(_ask_server, port)
        finally:
            process.kill()


def _is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers must end with it.
    sys.exit(main())
