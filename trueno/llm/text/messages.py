"""Chat messages as clients send them, checked and put into the one form that templates get."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from trueno.core.errors import InvalidTypeError
from trueno.llm.text.results import ToolCall

Message: TypeAlias = Mapping[str, Any]
"""`role` and `content`, and whatever else the template reads, such as `tool_calls`."""

#: Messages that are checked. A `content` is a string, or a list of several parts.
Chat: TypeAlias = list[dict[str, Any]]

# The names under which clients and templates keep an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def checked(messages: Iterable[object]) -> Chat:
    return [_checked(message, index) for index, message in enumerate(messages)]


def text_of(message: Message) -> str:
    """The content of a checked message, with a line between its parts."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _checked(message: object, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidTypeError(
            f"message {index} must be a dict with a role and content, not {reprlib.repr(message)}"
        )
    # API clients fill in every field that they know with None.
    fields = {key: value for key, value in message.items() if value is not None}
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InvalidTypeError(f"the tool_calls of message {index} must be a list")
    if calls:
        fields["tool_calls"] = [_template_call(call) for call in calls]
    else:  # To some templates, the key alone means a call.
        fields.pop("tool_calls", None)
    if "content" in fields or not calls:
        fields["content"] = _content(fields.get("content"), index)
    if reasoning := next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None):
        fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
    return fields


def _content(content: object, index: int) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidTypeError(
            f"the content of message {index} must be text, not {reprlib.repr(content)}"
        )
    parts = [_part(part, index) for part in content]
    return parts if len(parts) > 1 else text_of({"content": parts})


def _part(part: object, index: int) -> dict[str, Any]:
    match part:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image" | "image_url"}:
            found = "an image: pictures are not supported"
        case _:
            found = reprlib.repr(part)
    raise InvalidTypeError(f"the content of message {index} must be text, not {found}")


def _template_call(call: Any) -> object:
    """OpenAI sends a call's arguments as JSON text, and templates write them from a dict."""
    if isinstance(call, ToolCall):
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}
    match call:
        case {"function": {"arguments": str(text)} as given}:
            with suppress(ValueError, RecursionError):
                return {**call, "function": {**given, "arguments": json.loads(text or "{}")}}
    return call
