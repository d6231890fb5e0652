"""How a model writes a tool call, and how that is learned from what its template writes.

A form is the fixed text around the parts that vary, here for Qwen 3.5:

    <tool_call>\\n<function={name}>\\n      start
    <parameter=  KEY  >\\n                  Tags.first_key or later_key; the opener of Tags.text
    VALUE  \\n</parameter>\\n                its closer
    </function>\\n</tool_call>             closing
    \\n<tool_call>\\n<function={name}>\\n     again, and so on; after the last call, end

With no `Tags`, the arguments are one JSON object. Python's `f(a='x')` is a form with tags.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.llm.text.chat import ChatTemplate
from trueno.llm.text.quirks import SEVERAL_CALLS, probe_call, probe_tool, said

#: In a form, the tool's name, and any short word, such as a call's id or number.
NAME, WORD = "{name}", "{word}"
#: The quotes of JSON and Python, inside which a backslash escapes.
ESCAPING_QUOTES = ('"', "'")

CDATA = ("<![CDATA[", "]]>")

# Texts are compared in these units, so that none is cut inside a tag.
_UNIT = re.compile(r"<[^<>]*>?|\[/?[A-Z_]+\]|\{name\}|\{word\}|\w+|.", re.DOTALL)
_TAG_END = re.compile(r">|(?<=[A-Z]{2})\]")


@dataclass(frozen=True)
class Tags:
    """The text around each argument."""

    first_key: str
    later_key: str
    #: Between a key and a string, and after the string.
    text: tuple[str, str]
    #: The same for any other value, which is written as in JSON or Python.
    other: tuple[str, str]
    sorts_keys: bool = False
    #: Around some strings and no part of them, as is XML's CDATA.
    wrapper: tuple[str, str] = ("", "")

    @property
    def quote(self) -> str:
        """What stands on both sides of a string and of no other value, if anything."""
        quote = self.text[0].removeprefix(self.other[0])
        return quote if self.text == (self.other[0] + quote, quote + self.other[1]) else ""

    @property
    def string_end(self) -> tuple[str, str, str]:
        """The closer of a string, as: white space, the tag that ends the string, and the rest."""
        closer = self.text[1].lstrip()
        tag = "".join(_UNIT.findall(closer)[:1])
        return self.text[1].removesuffix(closer), tag, closer.removeprefix(tag)

    def written(self, arguments: Mapping[str, object]) -> str:
        written = ""
        for key, value in arguments.items():
            is_bare = isinstance(value, str) and self.quote not in ESCAPING_QUOTES
            opener, closer = self.text if is_bare else self.other
            text = value if is_bare else json.dumps(value, ensure_ascii=False)
            written += f"{self.later_key if written else self.first_key}{key}{opener}{text}{closer}"
        return written


@dataclass(frozen=True)
class CallForm:
    start: str
    closing: str = ""
    #: None if a reply holds only one call.
    again: str | None = None
    end: str = ""
    tags: Tags | None = None
    #: The beginning of `start` that can only mean a call. Without one, that takes a tool's name.
    opener: str = ""

    @property
    def spellings(self) -> list["CallForm"]:
        """Bare JSON is known by its first words, which a model may write with no spaces."""
        if self.opener or not self.start.startswith('{"'):
            return [self]
        return [self, replace(self, start=self.start.replace(" ", ""))]

    def opener_for(self, name: str) -> str:
        return self.opener or self.named_opener(name)

    def named_opener(self, name: str) -> str:
        """Enough of a call of this tool that no other text is taken for it."""
        start = self.start.partition(WORD)[0] + ("" if self.tags or WORD in self.start else "{")
        before, found, after = start.partition(NAME)
        return before + name + after.replace(NAME, name)[:2] if found else before

    def written(self, name: str, arguments: Any) -> str:
        body = json.dumps(arguments, ensure_ascii=False)
        if self.tags and isinstance(arguments, Mapping):
            body = self.tags.written(arguments)
        start = self.start.replace(WORD, "0").replace(NAME, name)
        return start + body + (self.closing + self.end).replace(WORD, "0")

    @property
    def texts(self) -> list[str]:
        texts = [self.start, self.closing, self.again or "", self.end]
        if tags := self.tags:
            texts += [tags.first_key, tags.later_key, *tags.text, *tags.other]
        return texts


def _units(text: str) -> list[str]:
    return _UNIT.findall(text)


# The probes' values. The keys are in alphabetical order, since some templates sort them.
_QUESTION, _ANSWER = "probe_question", "probe_answer"
_FIRST, _SECOND = "probe_first", "probe_second"
_ARGUMENTS = {"key_a": "probe_text", "key_b": 7319, "key_c": 4253}
_TYPES = {"key_a": "string", "key_b": "integer", "key_c": "integer", "key_d": "array"}
_TOOLS = [probe_tool(name, _TYPES) for name in (_FIRST, _SECOND)]
_ARGUMENT_TEXTS = [str(part) for pair in _ARGUMENTS.items() for part in pair]
# Ids, counters, and the name of a value's type.
_VARYING = re.compile(r'probeid0\d|\b\d\b|(?<=")(?:number|integer)(?=")')


class Learner:
    """Has a template write an answer and some calls, and compares them."""

    def __init__(
        self, template: ChatTemplate, end_tokens: Collection[str], reasoning_closer: str
    ) -> None:
        self._template, self._end_tokens = template, end_tokens
        self._reasoning_closer = reasoning_closer
        self._prompt = self._rendered().rpartition(_QUESTION)[2]
        self._answer = self._turn(said("assistant", _ANSWER))

    @property
    def describes_tools(self) -> bool:
        return _FIRST in self._rendered()

    @property
    def shows_calls(self) -> bool:
        return "probe_text" in self._reply(_ARGUMENTS)

    def form(self) -> CallForm | None:
        one = self._reply(_ARGUMENTS)
        if found := _around_json(one):
            tags, (start, after) = None, found
        elif tagged := self._around_tags(one):
            tags, start, after = tagged
        else:
            return None
        if NAME not in start:
            return None
        closing, again = after, None
        if between := self._between_calls(one.removesuffix(after), tags):
            closing = _common_start(after, between)
            again = between.removeprefix(closing)
        start, end = start.lstrip(), after.removeprefix(closing)
        return CallForm(start, closing, again, end, tags, self._opener(start))

    def _around_tags(self, one: str) -> tuple[Tags, str, str] | None:
        """The tags, and the text before and after the arguments."""
        pieces = re.split(f"({'|'.join(_ARGUMENT_TEXTS)})", one)
        if pieces[1::2] != _ARGUMENT_TEXTS:
            return None
        before, text_opener, after_text, opener, after_other, _, after_all = pieces[::2]
        closer = _common_start(after_other, after_all)
        later_key = after_other.removeprefix(closer)
        start = _common_start(before, self._reply({}))
        backwards = self._reply({"key_c": 1, "key_b": 2})
        tags = Tags(
            before.removeprefix(start),
            later_key,
            (text_opener, after_text.removesuffix(later_key)),
            (opener, closer),
            sorts_keys=backwards.find("key_b") < backwards.find("key_c"),
            wrapper=CDATA if CDATA[0] in self._reply({"key_a": "<&\n"}) else ("", ""),
        )
        after = after_all.removeprefix(closer)
        writes_literals = re.search(r"\[\s*61,\s*62\s*\]", self._reply({"key_d": [61, 62]}))
        if not (writes_literals and tags.string_end[1] and after.strip()):
            return None
        return tags, start, after

    def _between_calls(self, first: str, tags: Tags | None) -> str | None:
        """From the end of one call's arguments to the beginning of the next one's."""
        if self._template.has(SEVERAL_CALLS):
            return None
        both = self._reply(_ARGUMENTS, _ARGUMENTS)
        if not both.startswith(first):
            return None
        second = both.removeprefix(first)
        if tags:
            between = second.partition(f"{tags.first_key}key_a")[0]
        else:
            between = (_around_json(second) or ("", ""))[0]
        return between if NAME in between else None

    def _opener(self, start: str) -> str:
        """The fewest tags at the start of a call that an answer does not have."""
        fixed = start.partition(NAME)[0].partition(WORD)[0]
        beginnings = [fixed[: found.end()] for found in _TAG_END.finditer(fixed)]
        if "<" in fixed:
            beginnings.append(fixed)
        return next((text for text in beginnings if text not in self._answer), "")

    def _reply(self, *arguments: Mapping[str, object]) -> str:
        """What a model would write for calls with these arguments, with `NAME` and `WORD`."""
        names = (_FIRST, _SECOND)
        calls = [probe_call(at + 1, names[at], one) for at, one in enumerate(arguments)]
        turn = self._turn(said("assistant", "", tool_calls=calls))
        before_answer, _, after_answer = self._answer.partition(_ANSWER)
        shared = _common_start(turn, before_answer)
        if turn.startswith(self._prompt) and len(self._prompt) > len(shared):
            shared = self._prompt
        reply = turn.removeprefix(shared)
        reply = reply.rpartition(self._reasoning_closer)[2]
        # The turn's end is the first end token after the name, or else as it is after an answer.
        ends = [reply.find(token, reply.find(_FIRST) + 1) for token in self._end_tokens]
        if found := [at for at in ends if at >= 0]:
            reply = reply[: min(found)]
        else:
            reply = reply.removesuffix(_common_end(reply, after_answer))
        return _VARYING.sub(WORD, reply).replace(_FIRST, NAME).replace(_SECOND, NAME)

    def _turn(self, message: Mapping[str, object]) -> str:
        return self._rendered(message).rpartition(_QUESTION)[2]

    def _rendered(self, *replies: Mapping[str, object]) -> str:
        chat = [said("user", _QUESTION), *replies]
        variables = {"add_generation_prompt": not replies}
        try:
            return self._template.render(chat, tools=_TOOLS, template=variables)
        except InvalidValueError:
            return ""


def _around_json(text: str) -> tuple[str, str] | None:
    """The text before and after the probe's arguments, if they are JSON."""
    if found := re.search(r'\{\s*"key_a":\s*"probe_text",[^{}]*\}', text):
        return text[: found.start()], text[found.end() :]
    return None


def _common_start(one: str, other: str) -> str:
    return "".join(_shared(_units(one), _units(other)))


def _common_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(_units(one)[::-1], _units(other)[::-1])))


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [unit for unit, _ in pairs]
