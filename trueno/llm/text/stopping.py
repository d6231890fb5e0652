"""Ends streamed text at a stop string, which may arrive spread over several tokens."""

import reprlib
from collections.abc import Collection, Sequence

from trueno.core.errors import InvalidTypeError, InvalidValueError


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Collection) or not all(isinstance(s, str) for s in strings):
        raise InvalidTypeError(
            f"stop must be a string or a list of strings, not {reprlib.repr(stop)}"
        )
    if "" in strings:
        raise InvalidValueError("a stop string cannot be empty")
    return list(strings)


def cut(text: str, markers: Collection[str]) -> tuple[str, str, str]:
    """Like `partition`, at the first marker to be completed.

    Where there is none, the last part is the ending of `text` that may begin one.
    """
    # Going by where a match ends gives one result however the text was cut into tokens.
    if matches := [(at + len(m), at) for m in markers if (at := text.find(m)) >= 0]:
        end, start = min(matches)
        return text[:start], text[start:end], text[end:]
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return text[:start], "", text[start:]
    return text, "", ""


class StopStrings:
    """Passes text on, up to the first stop string to be completed and without it."""

    def __init__(self, stop: str | Sequence[str] | None = None) -> None:
        self._strings = checked_stops(stop)
        #: The ending that may begin a stop string.
        self.held = ""
        #: The stop string that was found.
        self.found = ""

    @property
    def stopped(self) -> bool:
        return bool(self.found)

    def push(self, text: str) -> str:
        """The text that is now safe to show. An ending that may begin a stop string waits."""
        if self.stopped:
            return ""
        safe, self.found, rest = cut(self.held + text, self._strings)
        self.held = "" if self.found else rest
        return safe

    def flush(self) -> str:
        """The text that was waiting, for when no more will come."""
        held, self.held = self.held, ""
        return held
