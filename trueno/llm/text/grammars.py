"""Holds a reply to a JSON schema, a regular expression, a grammar or its tools, with llguidance."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from trueno.core.optional import require
from trueno.llm.text.dialects import Thinking
from trueno.llm.text.grammar_trial import check_survivable
from trueno.llm.text.spelling import continuation_ids, control_tokens
from trueno.llm.text.tokenizer import Tokenizer
from trueno.llm.text.tools import Tools

KINDS = ("json_schema", "regex", "grammar")
MAX_CHARACTERS = 200_000

#: A grammar as llguidance takes it: {"json_schema": ...} or {"lark_grammar": ...}.
Source = dict[str, Any]

_JSON_STYLE = {
    # With free whitespace, a small model writes it for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Many models spell "ü" as an escape, and without this are forced to finish it as another.
    "json_allow_general_unicode_escapes": True,
}


def _llguidance() -> Any:
    return require("llguidance", "constrained output")


def answer_source(options: Mapping[str, Any]) -> Source | None:
    """The one of `KINDS` that `options` has."""
    match [(kind, options[kind]) for kind in KINDS if options.get(kind) is not None]:
        case []:
            return None
        case [("json_schema", schema)]:
            return _json_source(schema)
        case [(kind, str(text))]:
            try:
                grammar = _llguidance().grammar_from(kind, _limited(text, kind))
            except ValueError as error:
                raise InvalidValueError(f"the grammar is not Lark or GBNF: {error}") from None
            is_wrapped = grammar.startswith("{")
            return json.loads(grammar)["grammars"][0] if is_wrapped else {"lark_grammar": grammar}
        case [(kind, value)]:
            raise InvalidTypeError(f"{kind} must be a string, not {reprlib.repr(value)}")
    raise InvalidValueError(f"give at most one of {', '.join(KINDS)}")


def _json_source(schema: Any) -> Source:
    if hasattr(schema, "model_json_schema"):  # A Pydantic model.
        schema = schema.model_json_schema()
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        schema = json.loads(text)
        if '"allOf"' not in text and '"oneOf"' not in text:  # These weigh one part against another.
            _close_objects(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"the JSON schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidTypeError(f"a JSON schema must be a dict, not {reprlib.repr(schema)}")
    _limited(text, "JSON schema")
    return {"json_schema": {"x-guidance": _JSON_STYLE} | schema}


def _close_objects(schema: object) -> None:
    """Forbid unlisted keys where a schema is silent on them: models invent them without end."""
    if isinstance(schema, list):
        for item in schema:
            _close_objects(item)
    if not isinstance(schema, dict):
        return
    if (listed := schema.get("properties")) and isinstance(listed, dict):
        if schema.keys() & {"anyOf", "$ref", "minProperties"}:
            return
        required = schema.get("required", [])
        if isinstance(required, list) and all(str(key) in listed for key in required):
            schema.setdefault("additionalProperties", False)
    for key in ("items", "prefixItems", "anyOf", "additionalProperties"):
        _close_objects(schema.get(key))
    for key in ("properties", "$defs", "definitions"):
        if isinstance(named := schema.get(key), dict):
            _close_objects(list(named.values()))


def _limited(text: str, kind: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InvalidValueError(
            f"the {kind} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    return text


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check("is not valid, or not supported")

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def mask(self) -> NDArray[np.uint32]:
        """A bit for each token, which is set if it may come next."""
        bits = self._matcher.compute_bitmask()
        self._check("is too complex, or allows no text")
        return np.frombuffer(bits, np.uint32)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check("is too complex")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().replace("<non-verbose/>", "").split())[:400]
            raise InvalidValueError(f"the schema or grammar {problem}: {cause}")


class Grammars:
    """Compiles grammars for one vocabulary, from any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def constraint(
        self,
        answer: Source | None,
        tools: Tools | None,
        thinking: Thinking | None,
        is_thinking: bool,
        answer_marker: str,
    ) -> Constraint:
        """Reasoning in any words, if `thinking`, and then the answer or the calls."""
        rules, sources = {"TEXT": r"/(?s:.*)/", "GAP": r"/\n{1,2}/"}, []
        choices = []
        if tools and tools.schemas:
            rules |= self._call_rules(tools)
            sources += [_json_source(schema) for schema in tools.schemas.values()]
            _limited(json.dumps(sources), "list of tools")
            is_free = not (answer or tools.required)
            if is_free and not tools.form.opener:
                raise UnsupportedError('for this model, strict tools need tool_choice="required"')
            opener = tools.form.opener
            lead = self._text_until(opener, rules) if is_free else self._literal(opener)
            choices.append(f"{lead} calls")
        if not (tools and tools.required):
            body = f"@part{len(sources)}" if answer else "TEXT?"
            choices.append(f"{self._literal(answer_marker)} {body}")
            sources += [answer] if answer else []
        rules["start"] = f"({' | '.join(choices)})"
        if thinking:
            thought = f"{self._text_until(thinking.closer, rules)} GAP?"
            thought = thought if is_thinking else f"({self._literal(thinking.opener)} {thought})?"
            rules["start"] = f"{thought} {rules['start']}"
        lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        named = [source | {"name": f"part{index}"} for index, source in enumerate(sources)]
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *named]})
        llguidance = _llguidance()
        check_survivable(sources)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return Constraint(llguidance.LLMatcher(self._trie, grammar, log_level=0, limits=limits))

    def _call_rules(self, tools: Tools) -> dict[str, str]:
        form, literal = tools.form, self._literal
        before, after = form.call.split("ARGUMENTS")
        calls = (
            f"{literal(before.replace('NAME', name))} @part{index} {literal(after)}"
            for index, name in enumerate(tools.schemas)
        )
        more = f"({literal(form.between)} call)*" if form.between and tools.parallel else ""
        first, last = map(literal, form.around)
        return {"call": " | ".join(calls), "calls": f"{first} call {more} {last}"}

    def _text_until(self, marker: str, rules: dict[str, str]) -> str:
        """Any text, and then `marker`. Text never holds a control token."""
        first, *rest = self._symbols(marker)
        if first.startswith("<"):
            return " ".join(["TEXT?", first, *rest])
        name = f"until{len(rules)}"
        rules[f"{name}[lazy]"] = f"TEXT {first}"
        return " ".join([name, *rest])

    def _literal(self, text: str) -> str:
        return " ".join(self._symbols(text))

    def _symbols(self, text: str) -> Iterator[str]:
        """`text` in Lark, with its control tokens by their ids."""
        controls = control_tokens(self._tokenizer, text)
        pattern = "|".join(map(re.escape, controls)) or "(?!)"
        for part in filter(None, re.split(f"({pattern})", text)):
            yield f"<[{controls[part]}]>" if part in controls else json.dumps(part)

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
        self._of_byte = {text[0]: i for i, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = continuation_ids(self._tokenizer, text.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]
