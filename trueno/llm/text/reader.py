"""Turns the tokens of one reply into pieces, and says which tokens it may have next."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from trueno.llm.engine.requests import Mask, Pick
from trueno.llm.text.grammars import Constraint
from trueno.llm.text.reasoning import Thinking
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.results import FinishReason, Piece, TokenLogprob
from trueno.llm.text.spelling import control_tokens, written_ids
from trueno.llm.text.stopping import StopStrings
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.text.tools import Tools

# A control token is no text, but a stop string or a marker may name it. It then travels through
# the text as its id, written in two lone surrogates, which no valid text holds.
_HIGH, _LOW = 0xD800, 0xDC00
_CODE = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def _code(token: int) -> str:
    return chr(_HIGH + token // 1024) + chr(_LOW + token % 1024)


@dataclass(frozen=True)
class ReplyRules:
    """How the replies to one prompt are read and held. Several readers may share them."""

    thinking: Thinking | None
    #: Whether the prompt has opened the reasoning.
    is_thinking: bool
    max_reasoning_tokens: int | None
    tools: Tools | None
    #: The grammar from the first token on, and that from the opener of a call on.
    whole: Constraint | None
    calls: Constraint | None
    stop: Sequence[str]
    ignore_eos: bool
    #: Whether `text` is only the answer.
    split: bool


class Reader:
    """The engine calls it on the device's thread."""

    def __init__(self, tokenizer: Tokenizer, rules: ReplyRules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._constraint = rules.whole and rules.whole.copy()
        self._parser = ReplyParser(
            rules.thinking, rules.is_thinking, rules.tools, self._open_calls, bool(rules.whole)
        )
        self._budget = _ReasoningBudget(tokenizer, rules)
        self._decoder = tokenizer.text_stream()
        self._opener_endings = {opener[-1].encode()[-1] for opener in self._parser.all_openers}
        #: The control tokens that the parser is shown, by their codes.
        self._spellings: dict[str, str] = {}
        #: Those and the ones that stop strings name.
        self._codes: dict[int, str] = {}
        self._show(self._parser.all_markers)
        self._stop = StopStrings([*rules.stop, *self._coded(rules.stop)])

    @property
    def constrained(self) -> bool:
        return bool(self._rules.whole or self._rules.calls) or self._is_budgeted

    @property
    def _is_budgeted(self) -> bool:
        return self._budget.left is not None and self._parser.may_reason

    def masks(self, guesses: Sequence[int]) -> list[Mask | None]:
        """The next mask, and that after each guess, up to one that may change the rules."""
        if self._budget.forced:
            mask = np.zeros(-(-self._tokenizer.vocab_size // 32), np.uint32)
            mask[self._budget.forced[0] // 32] = 1 << self._budget.forced[0] % 32
            return [mask]
        if self._is_budgeted:
            guesses = guesses[: max(0, (self._budget.left or 0) - 1)]
        safe = list(takewhile(self._changes_no_rule, guesses))
        if self._constraint:
            return [*self._constraint.masks(safe)]
        return [None] * (1 + len(safe))

    def push(self, pick: Pick, is_last: bool) -> Piece:
        token, parser = pick.token, self._parser
        is_held = self._constraint is not None
        is_end = token in self._tokenizer.end_ids and (is_held or not self._rules.ignore_eos)
        if self._constraint:
            self._constraint.advance(token)
        text = "" if is_end else self._decoder.push(token) + self._codes.get(token, "")
        text = self._stop.push(text)
        is_complete = self._constraint is not None and self._constraint.is_complete
        has_stopped = is_end or self._stop.stopped or is_complete
        if has_stopped or is_last:
            text += self._stop.push(self._decoder.flush()) + self._stop.flush()
        was_thinking = parser.is_thinking
        parts = parser.push(self._spelled(text), has_stopped or is_last)
        is_settled = not (self._stop.held or self._decoder.is_inside_character)
        self._budget.count(was_thinking, can_close=parser.is_thinking and is_settled)
        has_logprob = pick.logprob is not None and not is_end
        return Piece(
            parts.text if self._rules.split else _CODE.sub("", text),
            None if is_end else token,
            self._finish_reason(has_stopped, is_last),
            parts.reasoning,
            tuple(parts.calls),
            TokenLogprob(token, pick.logprob or 0.0, pick.top) if has_logprob else None,
            tuple(parts.deltas),
            self._spelled(self._stop.found, everything=True) or None,
        )

    def _finish_reason(self, has_stopped: bool, is_last: bool) -> FinishReason | None:
        calls = self._parser.call_parser
        if not (has_stopped or (calls and calls.is_complete)):
            return "length" if is_last else None
        if not calls:
            return "stop"
        return "length" if calls.is_in_call else "tool_calls"

    def _open_calls(self, written: str) -> bool:
        """Switch to the grammar of calls, if it allows what the model has written of one."""
        rules = self._rules
        assert rules.calls and rules.tools
        self._show(text for form in rules.tools.dialect.forms for text in form.texts)
        tokens = written_ids(self._tokenizer, written + self._spelled(self._stop.held))
        constraint = rules.calls.copy()
        if not constraint.allows(tokens):
            return False
        for token in tokens:
            constraint.advance(token)
        self._constraint = constraint
        return True

    def _changes_no_rule(self, guess: int) -> bool:
        if guess in self._tokenizer.end_ids or guess >= self._tokenizer.vocab_size:
            return False
        if self._parser.call_parser or not self._opener_endings:
            return True
        # Any token may release an opener that a stop string holds back.
        spelling = self._tokenizer.token_bytes(guess)
        return not self._rules.stop and self._opener_endings.isdisjoint(spelling)

    def _show(self, markers: Iterable[str]) -> None:
        for text, token in control_tokens(self._tokenizer, " ".join(markers)).items():
            self._codes[token] = _code(token)
            self._spellings[_code(token)] = text

    def _spelled(self, text: str, everything: bool = False) -> str:
        def spelling(code: re.Match[str]) -> str:
            if not everything:
                return self._spellings.get(code[0], "")
            high, low = map(ord, code[0])
            return self._tokenizer.decode([(high - _HIGH) * 1024 + low - _LOW])

        return _CODE.sub(spelling, text)

    def _coded(self, stop: Iterable[str]) -> list[str]:
        """The stop strings that spell control tokens, with those as codes."""
        coded = []
        for string in stop:
            if controls := control_tokens(self._tokenizer, string):
                for text, token in controls.items():
                    string = string.replace(text, self._codes.setdefault(token, _code(token)))
                coded.append(string)
        return coded


class _ReasoningBudget:
    """Counts the tokens of reasoning, and at their limit has the model close it."""

    def __init__(self, tokenizer: Tokenizer, rules: ReplyRules) -> None:
        self._tokenizer, self._thinking = tokenizer, rules.thinking
        #: None if there is no limit.
        self.left = rules.max_reasoning_tokens if rules.thinking else None
        self._may_call = rules.calls is not None
        #: The tokens that must come next.
        self.forced: list[int] = []
        self.count(was_thinking=False, can_close=rules.is_thinking)

    def count(self, was_thinking: bool, can_close: bool) -> None:
        if self.left is None or not self._thinking:
            return
        if self.forced:
            del self.forced[0]
        elif was_thinking:
            self.left -= 1
        if self.left <= 0 and can_close and not self.forced:
            # Where an answer has a marker, the model could start to reason again without it. With
            # tools it gets one chance to call first.
            marker = "" if self._may_call else self._thinking.answer_marker
            self.forced = written_ids(self._tokenizer, self._thinking.closer + marker)
            self._may_call = False
