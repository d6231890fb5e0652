"""Reads tool calls in any form as they arrive, and gives their arguments as JSON, part by part.

A grammar has already held the text to its form (`call_grammar.py`), so nothing here can go wrong:
text that matches no pattern is text that has not all arrived.
"""

import codecs
import json
import re
import secrets
import string
from collections.abc import Generator
from contextlib import suppress
from typing import TypeAlias, TypeVar

from trueno.llm.text.call_forms import ESCAPING_QUOTES, NAME, WORD, CallForm, Tags
from trueno.llm.text.results import ToolCall, ToolCallDelta
from trueno.llm.text.schemas import Parameter
from trueno.llm.text.stopping import cut
from trueno.llm.text.tools import Tool, Tools

T = TypeVar("T")
#: A step of reading, which yields whenever it needs more text.
Reading: TypeAlias = Generator[None, None, T]

# Mistral's templates refuse an id that is not nine letters and digits.
_ID_LENGTH, _ID_CHARACTERS = 9, string.ascii_letters + string.digits
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NULLS = ("null", "None")
_SEPARATORS = {",": ", ", ":": ": "}
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])"
_ANY_PARAMETER = Parameter.of({}, {})


class CallParser:
    """It is given a reply from its first call's opener on."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._unread = ""
        self._reading = self._read_calls()
        self.calls: list[ToolCall] = []
        #: Whether the reply has made all the calls that it may.
        self.is_complete = False
        #: Whether a call has begun, and its arguments have not ended.
        self.is_in_call = True
        # The call that is being read: its JSON so far, and how much of that has been given out.
        self._id = self._name = self._json = ""
        self._given: int | None = None
        self._deltas: list[ToolCallDelta] = []

    def push(self, text: str) -> tuple[list[ToolCallDelta], list[ToolCall]]:
        """What `text` adds to calls, and the calls that it completes."""
        known = len(self.calls)
        self._unread += text
        next(self._reading, None)
        if self._name and self.is_in_call and not self._may_be_repeat():
            self._give_out()
        deltas, self._deltas = self._deltas, []
        return deltas, self.calls[known:]

    def _read_calls(self) -> Reading[None]:
        forms = self._tools.dialect.forms
        index, found = yield from self._take(*(self._pattern(form.start) for form in forms))
        form = forms[index]
        while True:
            yield from self._read_call(form, self._tools.allowed[found["name"]])
            if self.is_complete or form.again is None:
                return
            closing = "" if form.tags else form.closing  # Tagged arguments end by their closing.
            _, found = yield from self._take(self._pattern(closing + form.again))

    def _read_call(self, form: CallForm, tool: Tool) -> Reading[None]:
        self._id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        self._name, self._json, self._given, self.is_in_call = tool.name, "", None, True
        if form.tags:
            yield from self._read_tagged(form.tags, form.closing, tool)
        else:
            yield from self._read_literal()
        try:
            call = ToolCall(self._id, self._name, json.loads(self._json))
        except (ValueError, RecursionError):  # Thousands of digits or brackets: Python's limits.
            self.is_complete = True
            return
        self.is_in_call = False
        self.is_complete = self._may_be_repeat() or not self._tools.parallel
        if not self._may_be_repeat():
            self._give_out()
            self.calls.append(call)

    def _may_be_repeat(self) -> bool:
        """A small model that must call something repeats its call for ever, so that is dropped."""
        return self._tools.required and any(
            call.name == self._name
            and json.dumps(call.arguments, ensure_ascii=False).startswith(self._json)
            for call in self.calls
        )

    def _give_out(self) -> None:
        if self._given != len(self._json):
            self._deltas.append(ToolCallDelta(self._id, self._name, self._json[self._given :]))
            self._given = len(self._json)

    def _read_tagged(self, tags: Tags, closing: str, tool: Tool) -> Reading[None]:
        keys = "|".join([*map(re.escape, tool.parameters), r"[\w.-]+"])
        openers = [tags.other[0]] if tags.quote else [tags.text[0], tags.other[0]]
        before_key, comma = tags.first_key, ""
        self._json += "{"
        while True:
            key = rf"{self._pattern(before_key)}\s*(?P<key>{keys})"
            # The white space that ends an opener is exact, since a string may start with more.
            exact = [self._pattern(one) + one[len(one.rstrip()) :] for one in openers]
            index, found = yield from self._take(self._pattern(closing), *(key + e for e in exact))
            if index == 0:
                self._json += "}"
                return
            self._json += f'{comma}"{_escaped(found["key"])}": '
            parameter = tool.parameters.get(found["key"], _ANY_PARAMETER)
            if tags.text[0] == tags.other[0] and parameter.is_text(tool.is_held):
                yield from self._read_bare(tags, parameter.types)
            elif tags.text[0] != tags.other[0] and not tags.quote and index == 1:
                yield from self._read_bare(tags, frozenset({"string"}))
            else:
                yield from self._read_literal(tags.quote)
                yield from self._take(self._pattern(tags.other[1]))
            before_key, comma = tags.later_key, ", "

    def _read_bare(self, tags: Tags, types: frozenset[str]) -> Reading[None]:
        """A value with no quotes, which is a string if its schema allows that."""
        space, tag, rest = tags.string_end
        endings, (wrapper, unwrapper) = [space + tag, tag], tags.wrapper
        while wrapper and wrapper != self._unread and wrapper.startswith(self._unread):
            yield
        if wrapper and self._unread.startswith(wrapper):
            self._unread = self._unread.removeprefix(wrapper)
            endings.append(unwrapper + space + tag)
        held, is_open = "", False
        while True:
            text, found, self._unread = cut(self._unread, endings)
            held += text
            may_be_null = "null" in types and any(null.startswith(held) for null in _NULLS)
            if types and (is_open or not may_be_null):
                self._json += _escaped(held) if is_open else f'"{_escaped(held)}'
                held, is_open = "", True
            if found:
                break
            yield
        self._json += '"' if is_open else _guessed(held)
        yield from self._take(self._pattern(rest))

    def _read_literal(self, quote: str = "") -> Reading[None]:
        """A value as JSON or Python writes it, or with bare keys and a quote of the model's own."""
        quotes = "|".join(re.escape(one) for one in (quote, *ESCAPING_QUOTES) if one)
        depth = 0
        while True:
            index, found = yield from self._take(
                rf"\s*({quotes})",
                r"\s*([\[\]{},:])",
                r"\s*([\w.+-]+)(?=:)",
                r"\s*([\w.+-]+)(?=[^\w.+-])",
            )
            token = found[1]
            if index == 0:
                yield from self._read_string(token)
            elif index == 1:
                self._json += _SEPARATORS.get(token, token)
                depth += (token in "[{") - (token in "]}")
            else:
                self._json += f'"{token}"' if index == 2 else _PYTHON_CONSTANTS.get(token, token)
            if depth == 0:
                return

    def _read_string(self, quote: str) -> Reading[None]:
        self._json += '"'
        if quote in ESCAPING_QUOTES:
            while True:
                index, found = yield from self._take(quote, rf"[^\\{quote}]+", _ESCAPE)
                if index == 0:
                    break
                self._json += _escaped(found[0]) if index == 1 else _json_escape(found[0])
        else:
            while True:
                text, end, self._unread = cut(self._unread, [quote])
                self._json += _escaped(text)
                if end:
                    break
                yield
        self._json += '"'

    def _take(self, *patterns: str) -> Reading[tuple[int, re.Match[str]]]:
        """Wait until one of the patterns matches, and give its place among them and the match."""
        while True:
            for index, pattern in enumerate(patterns):
                if found := re.match(pattern, self._unread):
                    self._unread = self._unread[found.end() :]
                    return index, found
            yield

    def _pattern(self, fixed: str) -> str:
        """A piece of a form, with any white space between its words."""
        names = "|".join(map(re.escape, self._tools.allowed))
        holes = {NAME: rf"(?P<name>{names})(?=[^\w.-])", WORD: r"[\w-]+(?=[^\w-])"}
        pattern = ""
        for word in re.findall(rf"{re.escape(NAME)}|{re.escape(WORD)}|\w+|\S", fixed):
            pattern += r"\s*" + holes.get(word, re.escape(word))
            if word == NAME:
                holes[NAME] = "(?P=name)"
        return pattern


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _json_escape(escape: str) -> str:
    if escape[1] in '"\\/bfnrtu':
        return escape
    if escape[1] in "x'":
        return _escaped(codecs.decode(escape, "unicode_escape"))
    return _escaped(escape)  # Python keeps a backslash that escapes nothing.


def _guessed(text: str) -> str:
    """The JSON for a bare value whose type the schema leaves open."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_CONSTANTS.get(text, text))
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return f'"{_escaped(text)}"'
