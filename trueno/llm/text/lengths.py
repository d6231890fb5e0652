"""Keeps a text that cannot fit from being tokenized whole, which takes 500 bytes for each token."""

from collections.abc import Callable
from typing import TypeAlias

from trueno.core.errors import InvalidValueError

Encode: TypeAlias = Callable[[str], list[int]]

_SLICE_CHARACTERS = 16_384
#: The most tokens that a cut adds, or changes before it. WordPiece's longest word has 100 letters.
_TOKENS_AT_A_CUT = 128


class TooLongError(InvalidValueError):
    """A text has more tokens than a model's context."""

    def __init__(self, what: str, length: str, context: int, advice: str) -> None:
        super().__init__(f"{what} has {length}, but the context holds {context}; {advice}")
        self.context = context

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Another process gets the plain error, since this one cannot be made from its text."""
        return InvalidValueError, (str(self),)


def enough_of(text: str, tokens: int, encode: Encode) -> str:
    """`text`, or a beginning of it that has more than `tokens` tokens and starts with the same."""
    counted = 0
    for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        counted += max(0, len(encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_AT_A_CUT)
        if counted > tokens:
            return text[:end]
    return text
