"""Answer one prompt, or a file of them."""

import asyncio
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trueno.cli import generation, options
from trueno.cli.answer import Answer
from trueno.cli.console import note, one_line, warn
from trueno.cli.conversation import as_messages
from trueno.cli.prompt_files import Line, PromptFile, ResultFile, answer_all
from trueno.core.errors import InvalidValueError
from trueno.core.progress import is_watched, progress
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model
from trueno.llm.text.tokenizer import Prompt


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", help="the text to answer, or - for standard input")
    source.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE.jsonl",
        help='on each line, a JSON string or an object with "prompt" or "messages"',
    )
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="for the results of --prompts, not stdout")
    add("--resume", action="store_true", help="add to --output only the results that it lacks")
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    options.add_model_options(parser)
    generation.add_arguments(parser, DEFAULT_MAX_TOKENS)
    generation.add_tool_arguments(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.output and not arguments.prompts:
        raise InvalidValueError("--output goes with --prompts; redirect stdout for one prompt")
    if arguments.resume and not arguments.output:
        raise InvalidValueError("--resume needs the --output file to add to")
    if arguments.raw and arguments.system is not None:
        raise InvalidValueError("--system needs the chat template, which --raw switches off")
    answer = _answer_file if arguments.prompts else _answer_one
    return answer(arguments, generation.from_flags(arguments))


def _framing(model: Model, arguments: Namespace) -> Callable[[Prompt], Prompt]:
    """What turns a prompt as it was typed into the model's input."""
    if not arguments.raw:
        if model.tokenizer.has_chat_template:
            return partial(as_messages, system=arguments.system)
        unused = "" if arguments.system is None else ", without --system"
        warn(f"{model.name} has no chat template, so it continues the raw text{unused}")
    return lambda prompt: prompt


def _piped(is_raw: bool) -> str:
    """Standard input. A message does without the newline that `echo` adds."""
    text = sys.stdin.read().removeprefix("\ufeff")
    if not text.strip():
        raise InvalidValueError("-p - reads the prompt from standard input, which is empty")
    return text if is_raw else text.rstrip("\r\n")


def _answer_one(arguments: Namespace, flags: generation.Settings) -> int:
    prompt = _piped(arguments.raw) if arguments.prompt == "-" else arguments.prompt
    with (
        options.opened(arguments, Model) as model,
        generation.for_model(model, arguments, flags) as settings,
    ):
        answer = Answer(model.tokenizer, settings)
        answer.show(model.stream_sync(_framing(model, arguments)(prompt), **settings))
        cut = ", cut at --max-tokens or --context" if answer.finish_reason == "length" else ""
        note(f"{model.device.info}: {answer.speed()}{cut}")
    return 0


def _answer_file(arguments: Namespace, flags: generation.Settings) -> int:
    with (
        PromptFile(arguments.prompts) as prompts,
        ResultFile(arguments.output, resume=arguments.resume) as results,
        options.opened(arguments, Model) as model,
        generation.for_model(model, arguments, flags) as settings,
    ):
        frame, started = _framing(model, arguments), time.perf_counter()
        total = prompts.count()
        with progress("Answering", total or 0, "prompts", bool(total)) as advance:

            def report(line: Line, error: Exception | None) -> None:
                if error:
                    message = one_line("error", f"{prompts.path}, line {line.number}: {error}")
                    note("\n" * is_watched() + message)  # Below the bar.
                advance(1)

            tally = asyncio.run(answer_all(model, prompts, results, frame, settings, report))
        if not (tally.answered or tally.failed or tally.kept):
            raise InvalidValueError(f"{prompts.path} holds no prompts")
        rate = tally.tokens / (time.perf_counter() - started)
        kept = f", {tally.kept} kept from before" if tally.kept else ""
        note(
            f"{model.device.info}: {tally.answered} answered, {tally.failed} failed{kept}, "
            f"{rate:.1f} tokens/s"
        )
    return 1 if tally.failed else 0
