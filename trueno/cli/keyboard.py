"""Reads a user's messages on a terminal, with editing, several lines and a history."""

import os
from collections.abc import Iterable
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from trueno.core.files import cache_directory

_OWNER_ONLY = 0o600


class Keyboard:
    def __init__(self, commands: Iterable[str]) -> None:
        self._session: PromptSession[str] = PromptSession(
            history=_history(),
            key_bindings=_key_bindings(),
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            multiline=True,
            prompt_continuation="  ",
            reserve_space_for_menu=0,
            # With stdout redirected to a file, the prompt must still go to the terminal.
            output=None if os.isatty(1) else create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """One message. Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D `EOFError`."""
        return self._session.prompt("> ")


class _CommandCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)

    def get_completions(self, document: Document, complete_event: object) -> Iterable[Completion]:
        typed = document.text_before_cursor
        for command in self._commands:
            if typed and command.startswith(typed):
                yield Completion(command, start_position=-len(typed))


def _history() -> History:
    path = cache_directory() / "chat_history"
    with suppress(OSError):  # A cache that cannot be written costs only the history.
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, _OWNER_ONLY))
        return FileHistory(path)
    return InMemoryHistory()


def _key_bindings() -> KeyBindings:
    """Ctrl-C and Ctrl-D are bound here too, since a dumb terminal gets no other bindings."""
    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if event.app.key_processor.input_queue:
            # Nobody types that fast: this is a paste, on a terminal that does not mark pastes.
            buffer.insert_text("\n")
        elif buffer.text.endswith("\\"):
            buffer.document = Document(buffer.text.removesuffix("\\") + "\n")
        else:
            buffer.append_to_history()
            event.app.exit(result=buffer.text)

    @keys.add("escape", "enter")
    def start_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c")
    def discard(event: KeyPressEvent) -> None:
        event.app.exit(exception=KeyboardInterrupt)

    @keys.add("c-d")
    def delete_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.delete()
        else:
            event.app.exit(exception=EOFError)

    return keys
