"""Talk with a model. Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""

import importlib
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from trueno.cli import generation, options
from trueno.cli.answer import Answer
from trueno.cli.console import note, one_line
from trueno.cli.conversation import Conversation
from trueno.core.errors import InvalidValueError
from trueno.llm.model import Model

_FAREWELLS = ("/exit", "/quit", "/bye")
_HELP = "Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    generation.add_arguments(parser, max_tokens=None)
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    flags = generation.from_flags(arguments)
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):  # Loading it gives `input` line editing. Windows has its own.
            importlib.import_module("readline")
    with (
        options.opened(arguments, Model, warm=True) as model,
        generation.for_model(model, arguments, flags, warm=True) as settings,
    ):
        if not model.tokenizer.has_chat_template:
            raise InvalidValueError(f"{model.name} has no chat template; use trueno run --raw")
        conversation = Conversation(model, arguments.system, settings.get("template"))
        note(f"{model.name} on {model.device.info}. {_HELP}")
        while True:
            try:
                question = input("> " if is_terminal else "").strip()
                if question.lower() in _FAREWELLS:
                    return 0
                if question.lower() == "/clear":
                    conversation = Conversation(model, arguments.system, settings.get("template"))
                elif question.lower() in ("/help", "/?"):
                    note(_HELP)
                elif question:
                    _take_turn(conversation, question, settings)
            except InvalidValueError as error:
                note(one_line("error", error))
            except KeyboardInterrupt:
                note("")
            except EOFError:
                note("")
                return 0


def _take_turn(conversation: Conversation, question: str, settings: generation.Settings) -> None:
    if forgotten := conversation.make_room(question, settings.get("max_tokens")):
        turns = "turn is" if forgotten == 1 else f"{forgotten} turns are"
        note(f"[the context is full: the oldest {turns} forgotten]")
    answer = Answer(conversation.model.tokenizer, settings)
    try:
        answer.show(conversation.model.stream_sync(conversation.prompt(question), **settings))
    finally:
        if answer.text:
            conversation.remember(question, answer.text)
    if not sys.stdout.isatty():
        print(flush=True)
    note(f"[{answer.speed()}{', cut short' if answer.finish_reason == 'length' else ''}]")
