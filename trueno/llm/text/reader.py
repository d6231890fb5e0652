"""Turns the tokens of one reply into pieces, and says which tokens it may have next."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trueno.llm.engine.requests import Pick
from trueno.llm.text.grammars import Constraint
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.results import FinishReason, Piece, TokenLogprob
from trueno.llm.text.spelling import control_tokens
from trueno.llm.text.stopping import StopStrings
from trueno.llm.text.tokenizer import Tokenizer

# A control token is no text, but a stop string or a marker may name it. It then travels through
# the text as its id, written in two lone surrogates, which no valid text holds.
_HIGH, _LOW = 0xD800, 0xDC00
_CODE = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def _code(token: int) -> str:
    return chr(_HIGH + token // 1024) + chr(_LOW + token % 1024)


class Reader:
    """The engine calls it on the device's thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        constraint: Constraint | None,
        *,
        stop: Sequence[str],
        ignore_eos: bool,
        split: bool,
    ) -> None:
        self._parser, self._constraint, self._split = parser, constraint, split
        self.constrained = constraint is not None
        self._decoder = tokenizer.text_stream()
        self._end_ids = frozenset() if ignore_eos and not constraint else tokenizer.end_ids
        in_markers = control_tokens(tokenizer, " ".join(parser.all_markers))
        self._spellings = {_code(token): text for text, token in in_markers.items()}
        self._codes = {token: _code(token) for token in in_markers.values()}
        self._stop = StopStrings([*stop, *self._coded(tokenizer, stop)])

    def mask(self) -> NDArray[np.uint32] | None:
        return self._constraint.mask() if self._constraint else None

    def push(self, pick: Pick, is_last: bool) -> Piece:
        token, constraint, parser = pick.token, self._constraint, self._parser
        is_end = token in self._end_ids
        if constraint:
            constraint.advance(token)
        text = "" if is_end else self._decoder.push(token) + self._codes.get(token, "")
        text = self._stop.push(text)
        has_stopped = is_end or self._stop.stopped or bool(constraint and constraint.is_complete)
        if has_stopped or is_last:
            text += self._stop.push(self._decoder.flush()) + self._stop.flush()
        spelled = _CODE.sub(lambda code: self._spellings.get(code[0], ""), text)
        parts = parser.push(spelled, has_stopped or is_last)
        reason: FinishReason | None = "length" if is_last else None
        if has_stopped or parser.is_complete:
            reason = "tool_calls" if parser.calls else "stop"
        has_logprob = pick.logprob is not None and not is_end
        return Piece(
            parts.text if self._split else _CODE.sub("", text),
            None if is_end else token,
            reason,
            parts.reasoning,
            tuple(parts.calls),
            TokenLogprob(token, pick.logprob or 0.0, pick.top) if has_logprob else None,
        )

    def _coded(self, tokenizer: Tokenizer, stop: Iterable[str]) -> list[str]:
        """The stop strings that spell control tokens, with those as codes."""
        coded = []
        for string in stop:
            if controls := control_tokens(tokenizer, string):
                for text, token in controls.items():
                    string = string.replace(text, self._codes.setdefault(token, _code(token)))
                coded.append(string)
        return coded
