"""Finds tokens such as <|im_end|> in text, and keeps a user's text from spelling one."""

import bisect
import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import cached_property

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text.vocabulary import Strip, Vocabulary

# Written after the first character of a control token, this turns it into text. It is a lone
# surrogate, which no valid text holds, and it sits inside, where trimming doesn't reach it.
_BREAK = "\udfff"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TRUSTED_ROLES = ("system", "developer", "assistant")
# Unicode's White_Space, to which Python's own strip() adds four separators.
_WHITE_SPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c < " ")


class LiteralTokens:
    """The tokens that are matched whole, before the rest of a text goes to the codec."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids, self._strips = vocabulary.literal, vocabulary.strips()
        self._any = TokenSet(self._ids)
        self._not_control = TokenSet(self._ids.keys() - vocabulary.control.keys())
        self._control = TokenSet(vocabulary.control)
        self._markers = TokenSet(vocabulary.markers)

    def split(self, text: str, control: bool) -> Iterator[int | str]:
        """The ids of the literal tokens in `text`, and the stretches between them, unescaped."""
        parts = ["", *(self._any if control else self._not_control).pattern.split(text), ""]
        for before, stretch, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            if self._strips.get(before, 0) & Strip.AFTER:
                stretch = stretch.lstrip(_WHITE_SPACE)
            if self._strips.get(after, 0) & Strip.BEFORE:
                stretch = stretch.rstrip(_WHITE_SPACE)
            if plain := stretch.replace(_BREAK, ""):
                yield check_text(plain)
            if after:
                yield self._ids[after]

    def escape(self, text: str, role: str = "system") -> str:
        """`text` in a form where `split` finds no control token, whatever is appended to it.

        The program and the model may write other markers, such as <think>. Nobody else may.
        """
        return (self._control if role in _TRUSTED_ROLES else self._markers).escape(text)


class TokenSet:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._sorted = sorted(tokens)
        self._longest = max(map(len, self._sorted), default=0)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Captures the longest token. Gemma has thousands, so it is compiled only if it is used."""
        # `re` tries choices one by one, and groups by first character spare it most of them.
        choices = "|".join(
            f"(?:{'|'.join(map(re.escape, sorted(group, key=len, reverse=True)))})"
            for _, group in itertools.groupby(self._sorted, key=lambda token: token[0])
        )
        return re.compile(f"({choices or '(?!)'})(?!{_BREAK})")

    def escape(self, text: str) -> str:
        """`text` in a form where `LiteralTokens.split` finds none of these."""
        cuts = [0, *sorted({start + 1 for start in self._starts(check_text(text))}), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in itertools.pairwise(cuts))

    def _starts(self, text: str) -> Iterator[int]:
        """Where a token starts in `text`, or would if the right text followed."""
        match = self.pattern.search(text)
        while match:
            yield match.start()
            match = self.pattern.search(text, match.start() + 1)
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            at = bisect.bisect_left(self._sorted, text[start:end])
            if at < len(self._sorted) and self._sorted[at].startswith(text[start:end]):
                yield start


def check_text(text: object) -> str:
    """`text`, if it is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise InvalidTypeError(f"text must be a string, not {reprlib.repr(text)}")
    if found := _SURROGATE.search(text):
        raise InvalidValueError(
            f"the text is not valid Unicode: it has the lone surrogate {found[0]!a} "
            f"at position {found.start()}"
        )
    return text
