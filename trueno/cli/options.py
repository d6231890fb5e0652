"""The options that several commands share, and what they open."""

import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import cast

from trueno.backends.selection import open_device
from trueno.cli.console import warn
from trueno.core.config import BACKENDS, Config, resolve_config
from trueno.llm.convert.mixes import FILE_TYPES
from trueno.llm.engine.sampling import Sampling
from trueno.llm.loading import load
from trueno.llm.model import Model, Options
from trueno.llm.models.network import DEFAULT_CONTEXT
from trueno.llm.text.stopping import StopStrings

MODEL_HELP = "a GGUF file, a safetensors folder, or OWNER/NAME[:Q4_K_M] on the Hugging Face hub"


def word(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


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


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--system", metavar="TEXT", help="a system message to start with")
    add_quantize_option(parser)
    add(
        "--context",
        type=count,
        metavar="N",
        help=f"the most tokens in a sequence (default: {DEFAULT_CONTEXT}, or the model's limit)",
    )
    add("--kv-dtype", type=word, choices=("f16", "f32"), default="f16", help="the KV cache's type")


@contextmanager
def opened_model(arguments: Namespace) -> Iterator[Model]:
    # A missing model should be one line, not a remark on the device and then the error.
    with warnings.catch_warnings(record=True) as remarks:
        device = open_device(configuration(arguments))
    settings = {name: getattr(arguments, name) for name in ("context", "kv_dtype", "quantize")}
    with device, load(arguments.model, device, progress=True, **settings) as model:
        for remark in remarks:
            warn(remark.message)
        yield model


def add_generation_options(parser: ArgumentParser, max_tokens: int | None) -> None:
    add = parser.add_argument_group("generation (greedy without --temperature)").add_argument
    add(
        "--max-tokens",
        type=count,
        default=max_tokens,
        metavar="N",
        help=f"the longest answer (default: {max_tokens or 'the rest of the context'})",
    )
    add("--temperature", type=float, metavar="T", help="divides the logits before sampling")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past end tokens")


def generation_options(arguments: Namespace) -> Options:
    """Checked now, so that a slip costs no download."""
    names = [field.name for field in fields(Sampling) if field.name in arguments]
    sampling = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    Sampling(**sampling)
    StopStrings(arguments.stop)
    rest = {name: getattr(arguments, name) for name in ("max_tokens", "stop", "ignore_eos")}
    return cast(Options, sampling | rest)
