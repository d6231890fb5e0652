"""Chat messages to the text of a prompt, through the Jinja template in a model's file."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.optional import require

Message: TypeAlias = Mapping[str, Any]
"""`role` and `content`, and whatever else the template reads, such as `tool_calls`."""


class ChatTemplate:
    """A template with the variables, functions and whitespace rules that transformers gives it."""

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        require("jinja2", "a chat template")
        from trueno.llm.text.template_sandbox import SandboxedTemplate

        self._variables = {
            "bos_token": bos_token,
            "eos_token": eos_token,
            "tools": None,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }
        try:
            self._template = SandboxedTemplate(source, filters={"tojson": _to_json})
        except Exception as error:
            raise InvalidValueError(f"the chat template is broken: {_cause(error)}") from error

    def render(
        self,
        messages: Sequence[Message],
        escape: Callable[[str], str] = str,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt for `messages`, each string of which goes through `escape` first."""
        try:
            escaped = [_escaped(_checked(message, i), escape) for i, message in enumerate(messages)]
        except RecursionError:
            raise InvalidValueError("a message is nested too deeply, or contains itself") from None
        variables = {"messages": escaped, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self._variables | variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidValueError(f"the chat template failed: {_cause(error)}") from error


def _checked(message: object, index: int) -> Message:
    """`message` with its text parts joined, and without the `None`s that API clients fill in."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidTypeError(
            f"message {index} must be a dict with a role and content, not {reprlib.repr(message)}"
        )
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return fields | {"content": "".join(part["text"] for part in content)}
    if not isinstance(content, str) and not (content is None and fields.get("tool_calls")):
        raise InvalidTypeError(
            f"the content of message {index} must be text, not {reprlib.repr(content)}"
        )
    return fields


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _escaped(value: object, escape: Callable[[str], str]) -> object:
    """A copy made of JSON's types, so that a template reaches no object of the caller's."""
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, escape) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InvalidTypeError(f"a message may hold only JSON values, not {reprlib.repr(value)}")


def _cause(error: Exception) -> str:
    """One printable line: the text may come from the template."""
    line = " ".join(str(error).split())[:300]
    return "".join(filter(str.isprintable, line)) or type(error).__name__


def _raise_exception(message: str) -> NoReturn:
    raise InvalidValueError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
