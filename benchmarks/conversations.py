"""Speculation and an agent's conversation on the CPU, with Qwen3.5-4B's shape as Q4_K_M.

    python -m benchmarks.conversations [--layers 8] [--llama-server PATH] [--only SECTION,...]

The weights are random. The vocabulary and the chat template are Qwen3.5's own. The peer is the
current llama.cpp's server, built for this processor with -DGGML_NATIVE=ON.
"""

import inspect
import json
import socket
import statistics
import subprocess
import textwrap
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

import trueno
from benchmarks.cpu import in_turns, threads_of
from tests.support import llama_cpp_source
from trueno.bench.report import Engine, Figure, Skipped
from trueno.bench.timing import seconds_of
from trueno.core.files import cache_directory
from trueno.llm.engine.requests import Drafter, DraftRequest
from trueno.llm.files.gguf_header import parse_header
from trueno.llm.files.reading import map_file
from trueno.llm.model import Model, engine_of, prepare
from trueno.llm.synthetic import ModelShape, write_random_model

SECTIONS = ("speculation", "agent")
_DELTA_LAYERS = {
    "ssm.conv_kernel": 4,
    "ssm.group_count": 16,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "nextn_predict_layers": 1,
}
_GUESSES, _TIMED_STEPS = 3, 12
_TURNS, _TOOLS, _REPLY_TOKENS, _FILE_CHARACTERS = 10, 12, 48, 3000
#: The user asks anew after so many turns. The others answer a call of a tool.
_TURNS_A_QUESTION = 4
_CONTEXT, _SECONDS_TO_START = 32_768, 600

Chat = list[dict[str, Any]]
rng = np.random.default_rng(0)


def model_file(layers: int) -> Path:
    path = cache_directory() / "models" / f"random-qwen3.5-4b-{layers}-layers-q4_k_m.gguf"
    if not path.exists():
        keys = parse_header(map_file(llama_cpp_source.vocabulary("qwen35"))).metadata
        metadata = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
        metadata["tokenizer.chat_template"] = llama_cpp_source.chat_template("Qwen3.5-4B")
        size = len(keys["tokenizer.ggml.tokens"])
        shape = ModelShape("qwen35", layers, 2560, 9216, 16, 4, 256, size, 262_144, _DELTA_LAYERS)
        write_random_model(path, shape, tied=True, metadata=metadata)
    return path


class _AlwaysGuess:
    """Makes three guesses in every step, however few are right. By default all are wrong."""

    cost = 0.0

    def __init__(self, drafter: Drafter | None = None) -> None:
        self.drafter: Drafter = drafter or self

    def odds(self, tokens: Sequence[int]) -> list[float]:
        return [1.0] * _GUESSES

    def note(self, guessed: int, right: int) -> None:
        pass

    def draft(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        return [[0] * length for _, length in wanted]


def speculation(model: Model, subject: str, samples: int) -> Iterator[Figure]:
    """A random model's sampled text cannot be guessed, so each step gives one token."""

    def gaps(tokens: int, source: _AlwaysGuess | None = None, **more: Any) -> list[float]:
        options = {"max_tokens": tokens + 1, "ignore_eos": True, "temperature": 1, **more}
        job = prepare(model, rng.integers(256, size=1).tolist(), options)
        if source and job.request:
            job.request.guess_sources = [source]
        arrivals = [time.perf_counter() for _ in job.stream_sync()]
        return [1e3 * (later - earlier) for earlier, later in pairwise(arrivals)]

    def step(source: _AlwaysGuess | None) -> float:
        return statistics.median(gaps(_TIMED_STEPS, source))

    figure = partial(Engine.of(model.device).figure, "speculation", subject, unit="ms")
    sources = (None, _AlwaysGuess(), _AlwaysGuess(engine_of(model).runner.head))
    plain, checked, drafted = in_turns(samples, *(partial(step, source) for source in sources))
    yield figure("a plain step", plain)
    yield figure("checking 4 tokens, and cutting back", checked).against(plain, "a plain step")
    yield figure("drafting 3 tokens", drafted - checked).against(plain, "a plain step")
    trials = (lambda way=way: statistics.mean(gaps(256, speculate=way)) for way in (None, "auto"))
    without, auto = in_turns(min(samples, 2), *trials)
    yield figure("a token of 256 with auto", auto).against(without, "without")


def _tools() -> list[dict[str, Any]]:
    """Their descriptions are those of some of Python's own functions."""
    functions = [function for _, function in inspect.getmembers(statistics, inspect.isfunction)]
    described = [f for f in functions if len(inspect.getdoc(f) or "") > 300][:_TOOLS]
    path = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return [
        {
            "type": "function",
            "function": {"name": f.__name__, "description": inspect.getdoc(f), "parameters": path},
        }
        for f in described
    ]


def _turns(tool: str) -> Iterator[Chat]:
    """What an agent sends: a user's tasks, and between them its calls and their results."""
    source = inspect.getsource(textwrap) + inspect.getsource(statistics)
    chat: Chat = [{"role": "system", "content": inspect.getdoc(statistics)}]
    for turn in range(_TURNS):
        reply = {"role": "assistant", "reasoning_content": f"I need part {turn} of the file now."}
        if turn % _TURNS_A_QUESTION == 0:
            if turn:
                chat.append(reply | {"content": "I have read those parts, and they are correct."})
            chat.append({"role": "user", "content": f"Review the file, from part {turn} on."})
        else:
            function = {"name": tool, "arguments": json.dumps({"path": f"part{turn}.py"})}
            call = {"id": f"call{turn}", "type": "function", "function": function}
            part = source[turn * _FILE_CHARACTERS :][:_FILE_CHARACTERS]
            chat.append(reply | {"content": "", "tool_calls": [call]})
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": part})
        yield chat.copy()


@contextmanager
def llama_server(
    program: Path, path: Path, threads: int, *more: object
) -> Iterator[Callable[..., Any]]:
    """With its default prompt cache. The result posts a request for a chat completion."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = {"-m": path, "-t": threads, "-c": _CONTEXT, "--host": "127.0.0.1", "--port": port}
    command = [str(program), "--jinja", *(str(part) for pair in flags.items() for part in pair)]
    command += map(str, more)
    opener, address = build_opener(ProxyHandler({})), f"http://127.0.0.1:{port}"

    def post(**body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
        try:
            with opener.open(request) as response:
                return json.load(response)
        except HTTPError as error:
            raise RuntimeError(f"llama-server refused: {error.read().decode()}") from None

    def is_ready() -> bool:
        with suppress(OSError), opener.open(f"{address}/health"):
            return True
        return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"this did not start: {' '.join(command)}")
                time.sleep(0.2)
            yield post
        finally:
            server.terminate()


def agent(model: Model, subject: str, path: Path, peer: Path | None) -> Iterator[Figure | Skipped]:
    """Each side writes a reply of the full length, and is then sent the recorded one."""
    tools = _tools()
    turns = list(_turns(tools[0]["function"]["name"]))
    options: Any = {"tools": tools, "max_tokens": _REPLY_TOKENS}
    options |= {"temperature": 1, "seed": 0}

    def replay(ask: Callable[[Chat], object]) -> float:
        ask([{"role": "user", "content": "Hello."}])  # This also compiles, or warms up.
        return sum(seconds_of(partial(ask, chat)) for chat in turns)

    own = replay(lambda chat: model.generate_sync(chat, speculate="auto", **options))
    figure = partial(Engine.of(model.device).figure, "agent", subject)
    last = model.tokenizer.encode_prompt(turns[-1], tools=tools)
    yield figure("the last prompt", len(last), "tokens")
    yield figure("computed of all prompts", model.stats.prompt_tokens, "tokens")
    if peer is None:
        yield figure(f"{_TURNS} turns", own, "s")
        yield Skipped("llama.cpp", "--llama-server names no program")
        return
    threads, computed = threads_of(model.device), []
    with llama_server(peer, path, threads) as post:
        theirs = replay(lambda chat: computed.append(post(messages=chat, **options)["timings"]))
    tokens = sum(timings["prompt_n"] for timings in computed)
    engine = Engine("llama-server", f"{threads} threads")
    yield engine.figure("agent", subject, "computed of all prompts", tokens, "tokens")
    yield figure(f"{_TURNS} turns", own, "s").against(theirs, engine.name)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="a multiple of 4")
    parser.add_argument("--llama-server", type=Path, help="the peer's program")
    parser.add_argument("--only", default=",".join(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--samples", type=int, default=5)
    arguments = parser.parse_args(argv)
    if unknown := set(sections := arguments.only.split(",")) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    path, subject = model_file(arguments.layers), f"Qwen3.5-4B, {arguments.layers} layers"
    with trueno.open_device("cpu") as device:
        print(f"{Engine.of(device).measured_on}, {threads_of(device)} threads")
        for section in sections:
            with trueno.llm.load(path, device) as model:
                figures: Iterator[Figure | Skipped]
                if section == "speculation":
                    figures = speculation(model, subject, arguments.samples)
                else:
                    figures = agent(model, subject, path, arguments.llama_server)
                for figure in figures:
                    print(figure, flush=True)


if __name__ == "__main__":
    main()
