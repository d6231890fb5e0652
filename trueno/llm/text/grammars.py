"""Holds a reply to a JSON schema, a regular expression, a grammar or its tools, with llguidance."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.core.optional import require
from trueno.llm.engine.requests import Mask
from trueno.llm.text.abandonment import check_wanted
from trueno.llm.text.call_grammar import calls_rule
from trueno.llm.text.grammar_trial import LIMITS, check_survivable
from trueno.llm.text.lark import Lark
from trueno.llm.text.reasoning import Thinking
from trueno.llm.text.schemas import Source, json_source, limited
from trueno.llm.text.spelling import exact_ids
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.text.tools import Tools

KINDS = ("json_schema", "regex", "grammar")


class GrammarError(InvalidValueError):
    """The request's own grammar is at fault, even if that shows only in mid-reply."""


def _llguidance() -> Any:
    return require("llguidance", "constrained output")


def answer_source(options: Mapping[str, Any]) -> Source | None:
    """The one of `KINDS` that `options` has."""
    match [(kind, options[kind]) for kind in KINDS if options.get(kind) is not None]:
        case []:
            return None
        case [("json_schema", schema)]:
            return json_source(schema)
        case [(kind, str(text))]:
            try:
                grammar = _llguidance().grammar_from(kind, limited(text, kind))
            except ValueError as error:
                raise InvalidValueError(f"the grammar is not Lark or GBNF: {error}") from None
            is_wrapped = grammar.startswith("{")
            return json.loads(grammar)["grammars"][0] if is_wrapped else {"lark_grammar": grammar}
        case [(kind, value)]:
            raise InvalidTypeError(f"{kind} must be a string, not {reprlib.repr(value)}")
    raise InvalidValueError(f"give at most one of {', '.join(KINDS)}")


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check("is not valid, or not supported")

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allows(self, tokens: Sequence[int]) -> bool:
        return bool(self._matcher.validate_tokens(list(tokens)) == len(tokens))

    def mask(self) -> Mask:
        bits = self._matcher.compute_bitmask()
        self._check("is too complex, or allows no text")
        return np.frombuffer(bits, np.uint32)

    def masks(self, guesses: Sequence[int]) -> list[Mask]:
        """The next mask, and that after each guess, for as long as the grammar goes on."""
        masks, taken = [self.mask()], 0
        for guess in guesses:
            if not masks[-1][guess // 32] >> guess % 32 & 1:
                break
            self.advance(guess)
            taken += 1
            if self.is_complete:
                break
            masks.append(self.mask())
        if taken:
            self._matcher.rollback(taken)
        return masks

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check("is too complex")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().replace("<non-verbose/>", "").split())[:400]
            raise GrammarError(f"the schema or grammar {problem}: {cause}")


class Grammars:
    """Compiles grammars for one vocabulary, from any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def calls(self, tools: Tools) -> Constraint:
        """A reply from the opener of its first call on."""
        lark = Lark(self._tokenizer)
        return self._compiled(lark, calls_rule(lark, tools))

    def reply(
        self,
        answer: Source | None,
        tools: Tools | None,
        thinking: Thinking | None,
        is_thinking: bool,
        answer_marker: str,
    ) -> Constraint:
        """Reasoning in any words, if `thinking`, and then the answer or the calls."""
        lark, choices = Lark(self._tokenizer), []
        if tools and tools.allowed:
            lead = lark.literal(tools.dialect.lead) if answer_marker else ""
            choices.append(f"{lead} {calls_rule(lark, tools)}")
        if answer and not (tools and tools.required):
            choices.append(f"{lark.literal(answer_marker)} {lark.part(answer)}")
        start = f"({' | '.join(choices)})"
        if thinking:
            thought = rf"{lark.text_until(thinking.closer)} /\n{{1,2}}/?"
            if not is_thinking:
                thought = f"({lark.literal(thinking.opener)} {thought})?"
            start = f"{thought} {start}"
        return self._compiled(lark, start)

    def _compiled(self, lark: Lark, start: str) -> Constraint:
        llguidance = _llguidance()
        check_survivable(lark.parts)
        check_wanted()
        limits = llguidance.LLParserLimits(verbose_errors=False, **LIMITS)
        matcher = llguidance.LLMatcher(self._trie, lark.grammar(start), log_level=0, limits=limits)
        constraint = Constraint(matcher)
        constraint.mask()  # The first takes the longest, and copies inherit the work.
        return constraint

    @cached_property
    def _trie(self) -> Any:
        tokenizer, llguidance = self._tokenizer, _llguidance()
        if not tokenizer.end_ids:
            raise UnsupportedError("constrained output needs a vocabulary with an end token")
        vocabulary = _Vocabulary(tokenizer)
        ends = sorted(tokenizer.end_ids)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)


class _Vocabulary:
    """A tokenizer as llguidance wants it, which asks for the tokens of text that is forced."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.end_ids)
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, min(tokenizer.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        return exact_ids(self._tokenizer, text)
