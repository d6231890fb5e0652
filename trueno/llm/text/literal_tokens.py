"""Finds tokens such as <|im_end|> in text, and keeps a user's text from spelling one."""

import bisect
import itertools
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from trueno.core.errors import InvalidTypeError, InvalidValueError

# Written after the first character of a control token, this turns it into text. It is a lone
# surrogate, which no valid text holds, and it sits inside, where trimming doesn't reach it.
_BREAK = "\udfff"
_SURROGATE = re.compile("[\ud800-\udfff]")


class LiteralTokens:
    """The tokens that are matched whole, before the rest of a text goes to the codec."""

    def __init__(self, ids: Mapping[str, int], control: Collection[str]) -> None:
        self._ids = ids
        self._any = _alternatives(ids)
        self._control = _alternatives(control)
        self._not_control = _alternatives(token for token in ids if token not in control)
        self._control_tokens = sorted(control)
        self._longest = max(map(len, control), default=0)

    def split(self, text: str, control: bool) -> Iterator[int | str]:
        """The ids of the literal tokens in `text`, and the stretches between them, unescaped."""
        for i, part in enumerate((self._any if control else self._not_control).split(text)):
            if i % 2:
                yield self._ids[part]
            elif plain := part.replace(_BREAK, ""):
                yield check_text(plain)

    def escape(self, text: str) -> str:
        """`text` in a form where `split` finds no control token, whatever is appended to it."""
        end = len(check_text(text).rstrip())
        starts = {
            start
            for start in range(max(0, end - self._longest), end)
            if self._begins_control_token(text[start:end])
        }
        match = self._control.search(text)
        while match:
            starts.add(match.start())
            match = self._control.search(text, match.start() + 1)
        cuts = [0, *sorted(start + 1 for start in starts), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in itertools.pairwise(cuts))

    def _begins_control_token(self, text: str) -> bool:
        at = bisect.bisect_left(self._control_tokens, text)
        return at < len(self._control_tokens) and self._control_tokens[at].startswith(text)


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


def _alternatives(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of `tokens`, and that never matches if there is none."""
    choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})(?!{_BREAK})")
