"""Turn texts into vectors, or score them against a query."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trueno.cli import options
from trueno.cli.console import note
from trueno.cli.text_files import Text, read_texts
from trueno.core.errors import InvalidValueError
from trueno.core.files import atomic_path, file_errors
from trueno.core.progress import progress
from trueno.llm.encoder import Encoder, Floats
from trueno.llm.files.reading import blaming

# Enough to fill batches of each length, and few enough for progress to show.
_TEXTS_AT_ONCE = 1024


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=options.MODEL_HELP)
    texts = add("texts", nargs="+", metavar="TEXT", help="without any, the lines of --input")
    texts.required = False  # With nargs="*", argparse would refuse texts that follow an option.
    add(
        "--input",
        metavar="FILE",
        help="a text on each line, or JSON Lines or a JSON array of strings or of objects with "
        '"text" (default: standard input)',
    )
    add("--output", type=Path, metavar="FILE", help="an array if it ends in .npy, else JSON Lines")
    add("--query", metavar="TEXT", help="have a reranker score each text as an answer to this")
    add("--truncate", action="store_true", help="cut off what does not fit the context")
    add("--context", type=options.count, metavar="N", help="the most tokens in a text")
    options.add_quantize_option(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    texts = _texts(arguments)
    with options.opened(arguments, Encoder) as encoder:
        if encoder.reranks != (arguments.query is not None):
            need = "is a reranker, and needs" if encoder.reranks else "gives vectors, and takes no"
            raise InvalidValueError(f"{encoder.name} {need} --query")
        _check(encoder, texts, arguments)
        if arguments.output is None:
            _write_lines(sys.stdout.buffer, texts, _results(encoder, texts, arguments))
            return 0
        with atomic_path(arguments.output.expanduser()) as partial, partial.open("wb") as stream:
            results = _results(encoder, texts, arguments)
            if arguments.output.suffix.lower() == ".npy":
                np.save(stream, np.stack(list(results)))
            else:
                _write_lines(stream, texts, results)
        note(f"{encoder.device.info}: wrote {len(texts):,} results to {arguments.output}")
    return 0


def _texts(arguments: Namespace) -> list[Text]:
    if arguments.texts not in (None, ["-"]):
        if arguments.input:
            raise InvalidValueError("give the texts as arguments or with --input, not both")
        return [Text(f"text {n}", {"text": text}) for n, text in enumerate(arguments.texts, 1)]
    if arguments.input in (None, "-"):
        return read_texts("standard input", sys.stdin.buffer.read())
    with file_errors("read", path := Path(arguments.input).expanduser()):
        content = path.read_bytes()
    if arguments.output and arguments.output.exists() and arguments.output.samefile(path):
        raise InvalidValueError(f"{path} is the input; write to another file")
    return read_texts(arguments.input, content)


def _check(encoder: Encoder, texts: list[Text], arguments: Namespace) -> None:
    """All texts before the first result, so that a slip late in a file costs no work."""
    for each in texts:
        with blaming(each.place):
            tokens = encoder.count_tokens([each.text], arguments.query, arguments.truncate)
            if tokens > encoder.context:
                raise InvalidValueError(
                    f"{tokens:,} tokens do not fit the context of {encoder.context:,}; "
                    "split the text up, or pass --truncate"
                )


def _results(encoder: Encoder, texts: list[Text], arguments: Namespace) -> Iterator[Floats]:
    with progress("Encoding", len(texts), "texts", len(texts) > _TEXTS_AT_ONCE) as advance:
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = [each.text for each in texts[first : first + _TEXTS_AT_ONCE]]
            if encoder.reranks:
                yield from encoder.rerank_sync(arguments.query, part, truncate=arguments.truncate)
            else:
                yield from encoder.embed_sync(part, truncate=arguments.truncate)
            advance(len(part))


def _write_lines(stream: BinaryIO, texts: list[Text], results: Iterator[Floats]) -> None:
    for each, result in zip(texts, results, strict=True):
        # As few digits as float32 needs.
        digits = [float(text) for text in np.atleast_1d(result).astype(str)]
        found = {"embedding": digits} if result.ndim else {"score": digits[0]}
        line = json.dumps(each.fields | found, ensure_ascii=False) + "\n"
        stream.write(line.encode(errors="backslashreplace"))
    stream.flush()
