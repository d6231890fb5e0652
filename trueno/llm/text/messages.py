"""Chat messages as clients send them, checked and put into the one form that templates get."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.files.reading import blaming
from trueno.llm.text.results import ToolCall
from trueno.llm.vision.pictures import from_data_url

Message: TypeAlias = Mapping[str, Any]
"""`role` and `content`, and whatever else the template reads, such as `tool_calls`."""

#: Messages that are checked. A `content` is a string, or a list of parts that is not one text.
Chat: TypeAlias = list[dict[str, Any]]

MOST_PICTURES = 100
#: Where a message's parts are joined to a text, a picture is the lone surrogate with its number.
#: No valid text holds one.
_FIRST_SIGN = 0xD800
PICTURE_SIGN = re.compile(f"[{chr(_FIRST_SIGN)}-{chr(_FIRST_SIGN + MOST_PICTURES)}]")

# The names under which clients and templates keep an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def checked(messages: Iterable[object]) -> Chat:
    return [_checked(message, index) for index, message in enumerate(messages)]


def text_of(message: Message) -> str:
    """The content of a checked message, with a line between its parts."""
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    return "\n".join(
        part["text"] if "text" in part else chr(_FIRST_SIGN + part["number"]) for part in content
    )


def picture_numbers(message: Message) -> list[int]:
    """Those of the pictures in a checked message."""
    return [ord(sign) - _FIRST_SIGN for sign in PICTURE_SIGN.findall(text_of(message))]


def picture_parts(messages: Iterable[object]) -> list[Mapping[str, Any]]:
    """The parts that give a picture, in messages that may not have been checked."""
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    lists = (content for content in contents if isinstance(content, list))
    return [part for content in lists for part in content if _is_picture(part)]


def take_pictures(messages: Sequence[Any]) -> tuple[Sequence[Any], list[object]]:
    """The messages with only a number for each picture, and what gives the picture of each."""
    if (count := len(picture_parts(messages))) > MOST_PICTURES:
        raise InvalidValueError(f"the chat has {count} pictures, and the limit is {MOST_PICTURES}")
    sources: list[object] = []

    def numbered(part: Any) -> Any:
        if not _is_picture(part):
            return part
        with blaming(f"picture {len(sources) + 1}"):
            sources.append(_source_of(part))
        return {"type": "image", "number": len(sources) - 1}

    return [
        {**message, "content": [*map(numbered, message["content"])]}
        if picture_parts([message])
        else message
        for message in messages
    ], sources


def _is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _source_of(part: Mapping[str, Any]) -> object:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return from_data_url(url)
        case {"type": "image", "image": source} if source is not None:
            return source
    raise InvalidTypeError(
        'a picture is {"type": "image", "image": ...} or '
        f'{{"type": "image_url", "image_url": {{"url": ...}}}}, not {reprlib.repr(part)}'
    )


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
    return parts if len(parts) > 1 or any(map(_is_picture, parts)) else text_of({"content": parts})


def _part(part: object, index: int) -> dict[str, Any]:
    match part:
        case {"type": "image", "number": int(number)} if 0 <= number < MOST_PICTURES:
            return {"type": "image", "number": number}
        case {"text": str(text)}:
            return {"type": "text", "text": text}
    raise InvalidTypeError(
        f"the content of message {index} must be text or pictures, not {reprlib.repr(part)}"
    )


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
