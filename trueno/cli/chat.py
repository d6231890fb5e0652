"""Talk with a model. Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""

import difflib
import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from trueno.cli import generation, options
from trueno.cli.answer import Answer
from trueno.cli.console import note, one_line
from trueno.cli.conversation import (
    Conversation,
    Question,
    Turn,
    as_messages,
    data_url,
    user_message,
)
from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.optional import require
from trueno.llm.model import Model, prepare

#: A path such as /etc/hosts is no command, and nor is Qwen's /no_think.
_COMMAND = re.compile(r"(/[a-z]+|/\?)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/?": "/help"}
_HELP = """\
/set NAME VALUE  change an option, such as /set temperature 0.7 or /set system Be brief.
/set NAME        put an option back to its default
/set             show the options
/image FILE      send a picture with the next message
/clear           start a new conversation
/save FILE       write the conversation to a JSON file
/load FILE       go on with a saved conversation
/exit            leave, as Ctrl-D does
Alt-Enter, or a backslash before Enter, starts a new line. Ctrl-C stops an answer.
To send a message that looks like a command, double its slash."""


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    generation.add_arguments(parser)
    options.add_device_options(parser)


def run(arguments: Namespace, pictures: Sequence[str] = ()) -> int:
    flags = generation.from_flags(arguments)
    with (
        options.opened(arguments, Model, warm=True) as model,
        generation.for_model(model, arguments, flags, warm=True) as settings,
    ):
        if not model.tokenizer.has_chat_template:
            raise InvalidValueError(f"{model.name} has no chat template; use trueno run --raw")
        devices = options.devices_of(model)
        note(f"{model.name} on {devices}, with a context of {model.context:,} tokens.")
        note("Ctrl-C stops an answer, /help lists the commands, and /exit or Ctrl-D leaves.")
        chat = Chat(model, arguments.system, settings)
        for name in pictures:
            chat.attach(name)
        chat.run()
    return 0


class Chat:
    def __init__(self, model: Model, system: str | None, settings: generation.Settings) -> None:
        self._model, self._settings = model, settings
        self._conversation = Conversation(system)
        #: Those for the next message.
        self._pictures: list[str] = []
        #: Each takes the rest of its line.
        self._commands: dict[str, Callable[[str], None]] = {
            "/set": self._set,
            "/image": self.attach,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/help": lambda _: note(_HELP),
            "/exit": self._exit,
        }

    def run(self) -> None:
        read = self._reader()
        while True:
            try:
                self._respond_to(read().strip())
            except (InvalidValueError, FileAccessError) as error:
                note(one_line("error", error))
            except KeyboardInterrupt:
                note("")
            except EOFError:
                note("")
                return

    def attach(self, name: str) -> None:
        picture = data_url(path := _path(name, "/image cat.jpg"))
        # A picture that the model cannot take fails now, and changes nothing.
        prepare(self._model, [user_message(Question("", [picture]))], {})
        self._pictures.append(picture)
        note(f"[{path.name} goes with the next message]")

    def _reader(self) -> Callable[[], str]:
        if not sys.stdin.isatty():
            return input  # From a pipe, each line is a message.
        require("prompt_toolkit", "a chat in a terminal")
        from trueno.cli.keyboard import Keyboard

        return Keyboard(self._commands).read

    def _respond_to(self, message: str) -> None:
        if command := _COMMAND.fullmatch(message):
            self._command_named(command[1].lower())(command[2] or "")
        elif message.startswith("/") and _COMMAND.fullmatch(message[1:]):
            self._ask(message[1:])
        elif message:
            self._ask(message)

    def _command_named(self, name: str) -> Callable[[str], None]:
        if command := self._commands.get(_ALIASES.get(name, name)):
            return command
        similar = difflib.get_close_matches(name, self._commands, n=1)
        advice = f"did you mean {similar[0]}?" if similar else "/help lists the commands."
        raise InvalidValueError(f"unknown command {name}; {advice} To send it, write /{name}")

    def _ask(self, text: str) -> None:
        model, conversation = self._model, self._conversation
        question, self._pictures = Question(text, self._pictures), []
        if forgotten := conversation.make_room(model, question, self._settings):
            turns = "turn is" if forgotten == 1 else f"{forgotten} turns are"
            note(f"[the context is full: the oldest {turns} forgotten]")
        answer = Answer(model.tokenizer, self._settings, as_markdown=True)
        try:
            answer.show(model.stream_sync(conversation.prompt(question), **self._settings))
        finally:
            if answer.text:
                conversation.turns.append(Turn(question, answer.text))
        if not sys.stdout.isatty():
            print(flush=True)
        note(f"[{answer.speed()}{', cut short' if answer.finish_reason == 'length' else ''}]")

    def _set(self, assignment: str) -> None:
        name, *rest = re.split(r"\s*=\s*|\s+", assignment, maxsplit=1)
        value = rest[0] if rest else None
        if not name:
            self._show_options()
        elif name.lower() == "system":
            self._conversation.system = value
        else:
            changed = generation.with_option(self._settings, name, value)
            # A bad value fails now, and changes nothing.
            prepare(self._model, as_messages("Hello"), changed)
            self._settings = changed

    def _show_options(self) -> None:
        for name, value in ({"system": self._conversation.system} | self._settings).items():
            if value is not None and value is not False:
                note(f"{name} {json.dumps(value, ensure_ascii=False, default=repr)}")

    def _clear(self, _: str) -> None:
        self._conversation, self._pictures = Conversation(self._conversation.system), []

    def _save(self, name: str) -> None:
        self._conversation.save(path := _path(name, "/save chat.json"))
        note(f"[saved to {path}]")

    def _load(self, name: str) -> None:
        self._conversation = Conversation.load(path := _path(name, "/load chat.json"))
        note(f"[going on from turn {len(self._conversation.turns)} of {path}]")

    def _exit(self, _: str) -> None:
        raise EOFError


def _path(name: str, example: str) -> Path:
    if not name:
        raise InvalidValueError(f"name a file, as in {example}")
    return Path(name.strip("'\"")).expanduser()  # Terminals quote a file that is dropped on them.
