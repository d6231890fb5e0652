"""The flags that say how text is generated, and the library's options that they stand for."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trueno.cli import options
from trueno.cli.console import warn
from trueno.core.errors import InvalidValueError
from trueno.core.files import file_errors
from trueno.llm.loading import load
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model, Options, prepare, sampling_of
from trueno.llm.text.grammars import answer_source
from trueno.llm.text.stopping import checked_stops

Settings = dict[str, Any]
_WAYS_TO_GUESS = ("auto", "mtp", "lookup")


def add_model_settings(parser: ArgumentParser) -> None:
    """What a server takes too, for the requests that don't say otherwise."""
    add = parser.add_argument
    add("--model-defaults", action="store_true", help="sample as the model's own files suggest")
    add(
        "--speculate",
        metavar="HOW",
        help=f"guess ahead: {', '.join(_WAYS_TO_GUESS)}, off, or a smaller MODEL "
        "(default: auto, but off with -p or --prompts)",
    )
    add(
        "--template",
        action="append",
        type=_assignment,
        metavar="NAME=VALUE",
        help="a variable of the chat template, such as enable_thinking=false; may be repeated",
    )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to start with")
    add_model_settings(parser)
    group = parser.add_argument_group("generation (greedy without --temperature)")
    add = group.add_argument
    add(
        "--max-tokens",
        type=options.count,
        metavar="N",
        help=f"the longest answer (default: the rest of the context; {DEFAULT_MAX_TOKENS} with -p "
        "or --prompts)",
    )
    add("--temperature", "--temp", type=float, metavar="T", help="divides the logits")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="divides the logits of seen tokens")
    add("--presence-penalty", type=float, metavar="X", help="comes off the answer's tokens, once")
    add("--frequency-penalty", type=float, metavar="X", help="likewise, for each use")
    add("--logit-bias", action="append", type=_assignment, metavar="ID=X", help="add X to a logit")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past end tokens")
    add("--logprobs", type=int, metavar="N", help="report each token's, and the N likeliest")
    add("--max-reasoning-tokens", type=options.count, metavar="N", help="then the answer starts")
    add("--split-reasoning", action="store_true", help="show reasoning on stderr, not stdout")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="JSON|FILE", help="answer with JSON that fits this schema")
    add("--regex", metavar="PATTERN", help="answer with text that matches this")
    add("--grammar", metavar="TEXT|FILE", help="answer in this Lark or GBNF grammar")


def add_tool_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("tools").add_argument
    add("--tools", metavar="JSON|FILE", help="a list in OpenAI's form; calls are printed as JSON")
    add("--tool-choice", metavar="WHICH", help="auto, none, required, or a tool's name")


def from_flags(arguments: Namespace) -> Settings:
    """Checked now, so that a slip costs no download."""
    given = {
        name: value for name, value in vars(arguments).items() if name in Options.__annotations__
    }
    settings = {name: v for name, v in given.items() if v is not None or name == "max_tokens"}
    for name in settings.keys() & {"template", "logit_bias"}:
        settings[name] = dict(settings[name])
    for name in settings.keys() & {"json_schema", "tools"}:
        text = settings[name]
        text = text if text.lstrip().startswith(("{", "[")) else _read(text)
        try:
            settings[name] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"--{name.replace('_', '-')} is not JSON: {error}") from None
    if "grammar" in settings and not any(sign in settings["grammar"] for sign in ("start:", "::=")):
        settings["grammar"] = _read(settings["grammar"])
    check(settings)
    return settings


def check(settings: Settings) -> None:
    """As far as that can be done without a model."""
    sampling_of(settings)
    checked_stops(settings.get("stop"))
    answer_source(settings)


@contextmanager
def for_model(
    model: Model, arguments: Namespace, settings: Settings, warm: bool = False
) -> Iterator[Settings]:
    """`settings` over the model's own if those were asked for, and with a draft model loaded."""
    if arguments.model_defaults:
        if not model.recommended:
            warn(f"the files of {model.name} suggest no sampling settings")
        settings = model.recommended | settings
    with ExitStack() as stack:
        speculate = settings.get("speculate", "auto") or "off"
        if speculate == "off":
            speculate = None
        elif speculate not in _WAYS_TO_GUESS:
            speculate = stack.enter_context(load(speculate, model.device, progress=True, warm=warm))
        prepare(model, [0], {"speculate": speculate})  # An unfit choice fails now, and only once.
        yield settings | {"speculate": speculate}


def with_option(settings: Settings, name: str, text: str | None) -> Settings:
    """`settings` with one option as a user typed it, or without that option if `text` is None.

    A variable of the chat template is named as in `template.enable_thinking`.
    """
    name, _, variable = name.partition(".")
    name = name.strip("-").replace("-", "_").lower()
    if name not in Options.__annotations__:
        known = ", ".join(Options.__annotations__)
        raise InvalidValueError(f"unknown option {name!r}; those of generate are {known}")
    value = None if text is None else options.literal(text)
    if name == "speculate" and value == "off":
        value = None
    if variable:
        variables = (settings.get(name) or {}) | {variable: value}
        value = {key: given for key, given in variables.items() if given is not None}
    return settings | {name: value}


def _read(name: str) -> str:
    with file_errors("read", path := Path(name).expanduser()):
        return path.read_text("utf-8-sig", "replace")


def _assignment(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise ArgumentTypeError(f"expected a name, = and a value, not {text!r}")
    return name, options.literal(value)
