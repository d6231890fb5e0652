"""Ends streamed text at a stop string, which may arrive spread over several tokens."""

import reprlib
from collections.abc import Collection, Sequence

from trueno.core.errors import InvalidTypeError, InvalidValueError


class StopStrings:
    """Passes text on, up to the first stop string to be completed and without it."""

    def __init__(self, stop: str | Sequence[str] | None = None) -> None:
        strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(strings, Collection) or not all(isinstance(s, str) for s in strings):
            raise InvalidTypeError(
                f"stop must be a string or a list of strings, not {reprlib.repr(stop)}"
            )
        if "" in strings:
            raise InvalidValueError("a stop string cannot be empty")
        self._strings = tuple(strings)
        self._longest = max(map(len, strings), default=0)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """The text that is now safe to show. An ending that may begin a stop string waits."""
        if self.stopped:
            return ""
        text = self.flush() + text
        # Going by where a match ends gives one result however the text was cut into tokens.
        matches = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        """The text that was waiting, for when no more will come."""
        held, self._held = self._held, ""
        return held
