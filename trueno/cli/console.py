"""How commands talk: results on stdout, all else on stderr, and no traceback for a user's slip."""

import io
import os
import sys
import warnings
from collections.abc import Callable

from trueno.core.errors import TruenoError

# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def one_line(kind: str, message: object) -> str:
    return f"trueno: {kind}: {' '.join(part.strip() for part in str(message).splitlines())}"


def warn(message: object, *origin: object, **more: object) -> None:
    """Also stands in for `warnings.showwarning`, whose file and line mean nothing to a user."""
    note(one_line("warning", message))


def exit_status(command: Callable[[], int]) -> int:
    """Run `command`, and turn each expected way of failing into a status."""
    _choose_encodings()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            status = command()
        print(end="", flush=True)
        return status
    except KeyboardInterrupt:
        note("")
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except (TruenoError, OSError) as error:
        note(one_line("error", error))
        try:
            print(end="", flush=True)
        except OSError:
            _discard_output()
        return 1


def _choose_encodings() -> None:
    """A terminal shows what it can. Pipes and files carry UTF-8, where Windows would pick a code
    page that loses most of the world's letters."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="replace")


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
