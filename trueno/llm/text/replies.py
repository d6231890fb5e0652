"""Sorts a reply, as it arrives, into reasoning, the answer and tool calls."""

import json
import secrets
import string
from dataclasses import dataclass, field

from trueno.llm.text.dialects import Thinking
from trueno.llm.text.results import ToolCall
from trueno.llm.text.stopping import cut
from trueno.llm.text.tools import Tools

# Mistral's templates refuse an id that is not nine letters and digits.
_ID_LENGTH, _ID_CHARACTERS = 9, string.ascii_letters + string.digits


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """What looks like a call and is none comes back as text. Space around markers is dropped."""

    def __init__(self, thinking: Thinking | None, is_thinking: bool, tools: Tools | None) -> None:
        self._thinking, self._is_thinking, self._tools = thinking, is_thinking, tools
        self._openers = tools.openers if tools else set()
        self._unread = self._space = ""
        #: The opener that `_unread` starts with, while a call arrives.
        self._calling = ""
        self._follows_marker = is_thinking
        self._has_answered = False
        self.calls: list[ToolCall] = []
        #: Whether the reply has made all the calls that it may.
        self.is_complete = False

    @property
    def all_markers(self) -> list[str]:
        """Whatever it looks for. It must be shown the control tokens that these spell."""
        markers = list(self._openers)
        if thinking := self._thinking:
            markers += [thinking.opener, thinking.closer, *thinking.answers]
        if self._tools and self._openers:
            markers += [self._tools.form.call, *self._tools.form.framing]
        return markers

    def push(self, text: str, is_last: bool = False) -> Parts:
        parts = Parts()
        self._unread += text
        while not self.is_complete and (
            self._read_call(parts, is_last) if self._calling else self._read_text(parts)
        ):
            pass
        if is_last and not self.is_complete:
            if not (self._follows_marker and self.calls):  # That is a marker, cut short.
                self._add(parts, self._unread)
            if not (self._is_thinking or self._follows_marker):
                parts.text += self._space
        return parts

    def _markers(self) -> list[str]:
        thinking, tools = self._thinking, self._tools
        if thinking and self._is_thinking:
            return [thinking.closer]
        markers = [*self._openers, *(tools.form.framing if tools and self.calls else ())]
        if thinking:
            markers += [*thinking.answers, *([] if self._has_answered else [thinking.opener])]
        return markers

    def _read_text(self, parts: Parts) -> bool:
        """Read up to the next marker, and return whether there was one."""
        before, marker, self._unread = cut(self._unread, self._markers())
        self._add(parts, before)
        is_opener = self._thinking is not None and marker == self._thinking.opener
        if marker in self._openers:
            self._calling, self._unread = marker, marker + self._unread
        elif is_opener and self._has_answered:  # Only a reply's start can open its reasoning.
            self._add(parts, marker)
        elif marker:
            self._is_thinking, self._follows_marker, self._space = is_opener, True, ""
        return bool(marker)

    def _read_call(self, parts: Parts, is_last: bool) -> bool:
        """Read a call that is complete, and return whether to read on."""
        assert self._tools is not None
        try:
            found, rest = self._tools.form.parse(self._unread, self._tools.schemas)
        except (ValueError, RecursionError):
            if not is_last:
                return False
            found, rest = [], ""
        calls = [call for pair in found if (call := self._call(*pair))]
        if calls and len(calls) == len(found):
            for call in calls:
                self._accept(parts, call)
            self._unread, self._follows_marker, self._space = rest, True, ""
        else:
            self._add(parts, self._calling)
            self._unread = self._unread.removeprefix(self._calling)
        self._calling = ""
        return True

    def _accept(self, parts: Parts, call: ToolCall) -> None:
        assert self._tools is not None
        # A small model that must call something repeats its call for ever.
        is_repeat = any((c.name, c.arguments) == (call.name, call.arguments) for c in self.calls)
        if self.is_complete or (is_repeat and self._tools.required):
            self.is_complete = True
            return
        self.calls.append(call)
        parts.calls.append(call)
        self.is_complete = not self._tools.parallel

    def _call(self, name: object, arguments: object) -> ToolCall | None:
        assert self._tools is not None
        if isinstance(arguments, str):  # Some models quote the JSON, as OpenAI's API does.
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
        if not (isinstance(name, str) and name in self._tools.schemas and type(arguments) is dict):
            return None
        call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        return ToolCall(call_id, name, arguments)

    def _add(self, parts: Parts, text: str) -> None:
        """Space waits for what follows it, which may be a marker."""
        text = self._space + text
        if self._follows_marker:
            text = text.lstrip("\n")
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if not shown:
            return
        self._follows_marker = False
        if self._is_thinking:
            parts.reasoning += shown
        else:
            parts.text += shown
            self._has_answered = True
