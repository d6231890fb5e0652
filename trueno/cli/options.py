"""The options that several commands share, and what they open."""

import json
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from trueno.backends.selection import open_fastest
from trueno.cli.console import warn
from trueno.core.config import BACKENDS, Config, resolve_config
from trueno.core.errors import InvalidValueError
from trueno.llm.convert.mixes import FILE_TYPES
from trueno.llm.loading import load
from trueno.llm.model import Model

T = TypeVar("T")

MODEL_HELP = (
    "a pulled model, a GGUF file, a safetensors folder, or OWNER/NAME[:Q4_K_M] on Hugging Face"
)
_KV_DTYPES = ("f16", "f32", "q8_0")
#: The arguments of `load` that a command may have flags for.
_LOAD_SETTINGS = (
    "context",
    "kv_dtype",
    "quantize",
    "max_sequences",
    "max_queue",
    "cache_tokens",
    "host_cache",
    "draft",
)
_IS_ENCODER = "is an encoder; use trueno embed"


def word(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def literal(text: str) -> object:
    """The number, switch, list or object that `text` spells, or else `text` itself."""
    spellings = {"True": "true", "False": "false", "None": "null", "-inf": "-Infinity"}
    try:
        return json.loads(spellings.get(text, text))
    except (ValueError, RecursionError):
        return text


def add_device_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--backend", metavar="NAME", help=", ".join(BACKENDS))
    add("--adapter", metavar="NAME", help="an index or part of a name, from `trueno devices`")
    add("--config", metavar="FILE", help="a TOML file of settings, which the two above override")


def configuration(arguments: Namespace) -> Config:
    from_file = None if arguments.config is None else Config.from_file(arguments.config)
    return resolve_config(from_file, backend=arguments.backend, adapter=arguments.adapter)


def add_quantize_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        metavar="TYPE",
        help=f"what a safetensors model is converted to: {', '.join(FILE_TYPES)} (default: f16)",
    )


def add_load_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_quantize_option(parser)
    add(
        "--context",
        type=count,
        metavar="N",
        help="the most tokens in a sequence (default: the model's own, if memory holds it)",
    )
    add("--kv-dtype", type=word, choices=_KV_DTYPES, default="f16", help="the KV cache's type")


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_load_options(parser)
    parser.add_argument("--draft", metavar="HEAD", help="a draft head that is not beside MODEL")


@contextmanager
def opened(arguments: Namespace, kind: type[T], warm: bool = False) -> Iterator[T]:
    with opened_all(arguments, [arguments.model], warm) as (model,):
        if not isinstance(model, kind):
            use = "generates text; use trueno run" if isinstance(model, Model) else _IS_ENCODER
            raise InvalidValueError(f"{model.name} {use}")
        yield model


@contextmanager
def opened_all(arguments: Namespace, sources: Iterable[str], warm: bool) -> Iterator[list[Any]]:
    """The models, on one device."""
    # A missing model should be one line, not a remark on the device and then the error.
    with warnings.catch_warnings(record=True) as remarks:
        device = open_fastest(configuration(arguments))
    settings = {n: v for n in _LOAD_SETTINGS if (v := getattr(arguments, n, None)) is not None}
    with device, ExitStack() as stack:
        models = [
            stack.enter_context(load(source, device, progress=True, warm=warm, **settings))
            for source in sources
        ]
        for remark in remarks:
            warn(remark.message)
        yield models
