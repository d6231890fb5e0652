"""Answer a question or a file of prompts, or with neither, open a chat."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trueno.cli import chat, generation, options
from trueno.cli.answer import Answer
from trueno.cli.console import note, one_line, warn
from trueno.cli.conversation import Question, as_messages, data_url, user_message
from trueno.cli.interrupts import run_until_interrupted
from trueno.cli.prompt_files import Line, PromptFile, ResultFile, answer_all
from trueno.core.errors import InvalidValueError
from trueno.core.progress import is_watched, progress
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model
from trueno.llm.text.tokenizer import Prompt


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    question = parser.add_argument(
        "question", nargs="+", metavar="QUESTION", help="what to ask; piped text is added to it"
    )
    question.required = False  # With nargs="*", argparse would refuse one that follows an option.
    source = parser.add_mutually_exclusive_group()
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
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture that the question is about; give it again for more",
    )
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    generation.add_arguments(parser)
    generation.add_tool_arguments(parser)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.output and not arguments.prompts:
        raise InvalidValueError("--output goes with --prompts; redirect stdout for one prompt")
    if arguments.resume and not arguments.output:
        raise InvalidValueError("--resume needs the --output file to add to")
    if arguments.raw and arguments.system is not None:
        raise InvalidValueError("--system needs the chat template, which --raw switches off")
    if arguments.image and (arguments.raw or arguments.prompts):
        raise InvalidValueError("--image goes with a question, and not with --raw or --prompts")
    has_prompt = arguments.prompt is not None or arguments.prompts
    if has_prompt and arguments.question:
        raise InvalidValueError("give a question, or -p or --prompts, but not both")
    if not has_prompt and not arguments.question and sys.stdin.isatty():
        if arguments.raw or arguments.tools:
            raise InvalidValueError("--raw and --tools need a question; a chat takes neither")
        return chat.run(arguments, arguments.image)
    if has_prompt:  # The forms for scripts have the library's defaults, and not a chat's.
        arguments.speculate = arguments.speculate or "off"
        if arguments.max_tokens is None:
            arguments.max_tokens = DEFAULT_MAX_TOKENS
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


def _prompt(arguments: Namespace) -> str:
    if arguments.prompt not in (None, "-"):
        return str(arguments.prompt)
    question = " ".join(arguments.question or [])
    piped = "" if question and sys.stdin.isatty() else sys.stdin.read().removeprefix("\ufeff")
    if not piped.strip():
        if not question.strip():
            raise InvalidValueError("the prompt is read from standard input, which is empty")
        return question
    if not arguments.raw:
        piped = piped.rstrip("\r\n")  # A message does without the newline that `echo` adds.
    return f"{question}\n\n{piped}" if question else piped


def _answer_one(arguments: Namespace, flags: generation.Settings) -> int:
    prompt: Prompt = _prompt(arguments)
    if arguments.image:
        pictures = [*map(data_url, arguments.image)]  # A slip in a name should not cost a load.
        prompt = [user_message(Question(str(prompt), pictures))]
    with (
        options.opened(arguments, Model) as model,
        generation.for_model(model, arguments, flags) as settings,
    ):
        answer = Answer(model.tokenizer, settings, arguments.prompt is None and not arguments.raw)
        answer.show(model.stream_sync(_framing(model, arguments)(prompt), **settings))
        cut = ", cut at --max-tokens or --context" if answer.finish_reason == "length" else ""
        note(f"{options.devices_of(model)}: {answer.speed()}{cut}")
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
                    note(f"\n{message}" if is_watched() else message)  # Below the bar.
                advance(1)

            work = answer_all(model, prompts, results, frame, settings, report)
            tally = run_until_interrupted(work)
        if not (tally.answered or tally.failed or tally.kept):
            raise InvalidValueError(f"{prompts.path} holds no prompts")
        rate = tally.tokens / (time.perf_counter() - started)
        kept = f", {tally.kept} kept from before" if tally.kept else ""
        note(
            f"{options.devices_of(model)}: {tally.answered} answered, {tally.failed} failed{kept}, "
            f"{rate:.1f} tokens/s"
        )
    return 1 if tally.failed else 0
