"""From a picture to the first token on the CPU, beside llama.cpp's server, on the same two files.

    python -m benchmarks.pictures --llama-server PATH [--quantize q8_0] [MODEL]

The peer is the current llama.cpp, built for this processor with -DGGML_NATIVE=ON.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import trueno
from benchmarks.conversations import llama_server
from benchmarks.cpu import in_turns, threads_of
from tests.llm.towers import data_url, picture
from trueno.bench.report import Engine
from trueno.bench.timing import seconds_of
from trueno.llm.files.companions import projectors_beside
from trueno.llm.sources import resolve_model

_HEIGHT, _WIDTH = 480, 1280


def _chat(seed: int, question: str = "What is this?") -> list[dict[str, Any]]:
    part = {"type": "image_url", "image_url": {"url": data_url(picture(_HEIGHT, _WIDTH, seed))}}
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.pictures", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quantize", help="what a safetensors model is converted to")
    parser.add_argument("--llama-server", type=Path, required=True, help="the peer's program")
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args(argv)
    path, seeds = resolve_model(arguments.model, arguments.quantize, progress=True), count()
    with (
        trueno.open_device("cpu") as device,
        trueno.llm.load(path, device) as model,
        llama_server(
            arguments.llama_server, path, threads_of(device), "--mmproj", projectors_beside(path)[0]
        ) as post,
    ):
        print(f"{Engine.of(device).measured_on}, {threads_of(device)} threads")
        tokens = {}

        def own(chat: list[dict[str, Any]]) -> None:
            tokens["trueno"] = model.generate_sync(chat, max_tokens=1).prompt_tokens

        def theirs(chat: list[dict[str, Any]]) -> None:
            tokens["llama-server"] = post(messages=chat, max_tokens=1)["usage"]["prompt_tokens"]

        def with_new_picture(ask: Callable[[Any], None]) -> float:
            return seconds_of(partial(ask, _chat(next(seeds))))

        trials = (partial(with_new_picture, ask) for ask in (own, theirs))
        seconds, peers = in_turns(arguments.samples, *trials)
        figure = partial(Engine.of(device).figure, "pictures", model.name)
        print(f"The prompts' tokens: {tokens}")
        print(figure("to the first token", seconds, "s").against(peers, "llama-server"))
        runs, again = model.stats.pictures, _chat(next(seeds) - 2, "Which colours has it?")
        print(figure("a second question", seconds_of(partial(own, again)), "s"))
        print(figure("towers run for it", model.stats.pictures - runs, "runs"))


if __name__ == "__main__":
    main()
