"""Sorts a reply, as it arrives, into reasoning, the answer and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trueno.llm.text.calls import CallParser
from trueno.llm.text.reasoning import HARMONY, Thinking
from trueno.llm.text.results import ToolCall, ToolCallDelta
from trueno.llm.text.stopping import cut
from trueno.llm.text.tools import Tools

# A message of gpt-oss is a header that names its channel, then its text, and an end.
_HEADER_STARTS, _HEADER_END, _MESSAGE_END = ("<|start|>", "<|channel|>"), "<|message|>", "<|end|>"
_REASONING_CHANNEL = "analysis"


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    deltas: list[ToolCallDelta] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Space around markers is dropped. From the opener of a call on, a reply is only calls.

    `open_calls` gets the text from an opener on, and says whether that can become a call.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        is_thinking: bool,
        tools: Tools | None,
        open_calls: Callable[[str], bool],
        is_answer_held: bool = False,
    ) -> None:
        self._thinking, self.is_thinking = thinking, is_thinking
        self._tools, self._open_calls, self._is_answer_held = tools, open_calls, is_answer_held
        self._openers = tools.openers(in_reasoning=False) if tools else set()
        self._reasoning_openers = tools.openers(in_reasoning=True) if tools else set()
        self._unread = self._space = ""
        #: The part of a header that has arrived, while one is being read.
        self._header: str | None = None
        self._follows_marker = is_thinking
        self._has_reasoned = self._has_answered = False
        #: Set once a call has been opened.
        self.call_parser: CallParser | None = None

    @property
    def may_reason(self) -> bool:
        """Whether reasoning is under way, or can still begin."""
        if not self._thinking or self.call_parser:
            return False
        return self.is_thinking or self._thinking.names_channels or not self._has_answered

    @property
    def all_openers(self) -> set[str]:
        return self._openers | self._reasoning_openers

    @property
    def all_markers(self) -> list[str]:
        """Until a call is opened, it must be shown the control tokens that these spell."""
        markers = [self._thinking.opener, self._thinking.closer] if self._thinking else []
        if self._tools and self._openers:
            # An opener may end inside a control token, which a whole start spells.
            starts = (form.opener or form.start for form in self._tools.dialect.forms)
            markers += [*starts, *self._reasoning_openers]
        return markers

    def push(self, text: str, is_last: bool = False) -> Parts:
        parts = Parts()
        self._unread += text
        while not self.call_parser and self._read_text(parts):
            pass
        if self.call_parser:
            parts.deltas, parts.calls = self.call_parser.push(self._unread)
            self._unread = ""
        elif is_last:
            self._add(parts, self._unread)
            if not (self.is_thinking or self._follows_marker):
                parts.text += self._space
        return parts

    def _markers(self) -> list[str]:
        thinking, has_answered = self._thinking, self._has_answered
        if self._header is not None:
            return [_HEADER_END, *self._openers]
        if thinking is HARMONY:
            is_at_start = not (has_answered or self._has_reasoned or self.is_thinking)
            return [*_HEADER_STARTS, _MESSAGE_END, *(self._openers if is_at_start else ())]
        if thinking and self.is_thinking:
            return [thinking.closer, *self._reasoning_openers]
        markers = [] if has_answered and self._is_answer_held else list(self._openers)
        if thinking and thinking.names_channels:
            markers += [thinking.opener, thinking.closer]
        elif thinking and not has_answered:
            markers.append(thinking.opener)
        return markers

    def _read_text(self, parts: Parts) -> bool:
        """Read up to the next marker, and return whether there was one."""
        before, marker, self._unread = cut(self._unread, self._markers())
        self._add(parts, before)
        if not marker:
            return False
        if marker not in self._markers():  # The text before it has begun an answer.
            self._add(parts, marker)
        elif marker in self.all_openers:
            self._open(parts, marker)
        elif self._thinking is HARMONY:
            self._pass_harmony_marker(marker)
        else:
            self._turn_to(self._thinking is not None and marker == self._thinking.opener)
        return True

    def _open(self, parts: Parts, opener: str) -> None:
        if self._tools and self._open_calls(opener + self._unread):
            self._unread, self.is_thinking = opener + self._unread, False
            self.call_parser = CallParser(self._tools)
        else:
            self._add(parts, opener)

    def _pass_harmony_marker(self, marker: str) -> None:
        self._turn_to(marker == _HEADER_END and _REASONING_CHANNEL in (self._header or ""))
        self._header = "" if marker in _HEADER_STARTS else None

    def _turn_to(self, is_thinking: bool) -> None:
        self.is_thinking, self._follows_marker, self._space = is_thinking, True, ""

    def _add(self, parts: Parts, text: str) -> None:
        """Space waits for what follows it, which may be a marker."""
        if self._header is not None:
            self._header += text
            return
        text = self._space + text
        if self._follows_marker:
            text = text.lstrip("\n")
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if not shown:
            return
        if self._follows_marker and (
            self._has_reasoned if self.is_thinking else self._has_answered
        ):
            shown = f"\n\n{shown}"  # A second message of the same kind.
        self._follows_marker = False
        if self.is_thinking:
            parts.reasoning += shown
            self._has_reasoned = True
        else:
            parts.text += shown
            self._has_answered = True
