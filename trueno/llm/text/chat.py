"""Chat messages to the text of a prompt, through the Jinja template in a model's file."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NoReturn, TypeAlias

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.optional import require
from trueno.llm.text.results import ToolCall

Message: TypeAlias = Mapping[str, Any]
"""`role` and `content`, and whatever else the template reads, such as `tool_calls`."""

# The names under which clients and templates keep an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Marks the end of a message that is to be continued. No valid text holds a lone surrogate.
_CUT = "\udffe"


class ChatTemplate:
    """A template with the variables, functions and whitespace rules that transformers gives it."""

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        require("jinja2", "a chat template")
        from trueno.llm.text.template_sandbox import SandboxedTemplate

        self._variables = {
            "bos_token": bos_token,
            "eos_token": eos_token,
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
        escape: Callable[..., str] = lambda text, role="": text,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for `messages`. Each string goes through `escape`, with its message's role.

        `template` holds further variables, such as `enable_thinking`.
        """
        try:
            chat = [_escaped(m, partial(escape, role=m["role"])) for m in checked(messages)]
            given = _escaped({"tools": tools, **_checked_variables(template)}, escape)
        except RecursionError:
            raise InvalidValueError("a message is nested too deeply, or contains itself") from None
        variables = self._variables | {"add_generation_prompt": not continue_final_message} | given
        if not continue_final_message:
            return self._render(chat, variables)
        if chat[-1]["role"] != "assistant" or "content" not in chat[-1]:
            raise InvalidValueError(
                "continue_final_message needs an assistant's text to go on from"
            )
        chat[-1]["content"] += _CUT + " "
        prompt, cut, rest = self._render(chat, variables).rpartition(_CUT)
        if not cut:
            raise InvalidValueError("the chat template leaves out the message to continue")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # As the template trims.

    def _render(self, chat: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """A call may have no content. Templates expect that to be absent, or None, or empty."""
        has_gaps = any("content" not in message for message in chat)
        fillings: list[dict[str, Any]] = [{}, {"content": None}, {"content": ""}]
        for filling in fillings if has_gaps else fillings[:1]:
            filled = [message if "content" in message else message | filling for message in chat]
            try:
                return self._template.render(variables | {"messages": filled})
            except Exception as error:  # A template is a program, and can fail in any way.
                failure = error
        raise InvalidValueError(f"the chat template failed: {_cause(failure)}") from failure


def checked(messages: Iterable[object]) -> list[dict[str, Any]]:
    """Messages in OpenAI's form, as templates expect them."""
    return [_checked(message, index) for index, message in enumerate(messages)]


def _checked(message: object, index: int) -> dict[str, Any]:
    """`message` with its text parts joined, and without the `None`s that API clients fill in."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidTypeError(
            f"message {index} must be a dict with a role and content, not {reprlib.repr(message)}"
        )
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        fields["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and fields.get("tool_calls")):
        raise InvalidTypeError(
            f"the content of message {index} must be text, not {reprlib.repr(content)}"
        )
    if not isinstance(calls := fields.get("tool_calls", []), list | tuple):
        raise InvalidTypeError(f"the tool_calls of message {index} must be a list")
    if calls:
        fields["tool_calls"] = [_template_call(call) for call in calls]
    else:  # To some templates, the key alone means a call.
        fields.pop("tool_calls", None)
    if reasoning := next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None):
        fields = {"thinking": reasoning, **fields, "reasoning_content": reasoning}
    return fields


def _template_call(call: Any) -> object:
    """OpenAI sends a call's arguments as JSON text, and templates write them from a dict."""
    if isinstance(call, ToolCall):
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}
    match call:
        case {"function": {"arguments": str(text)} as given}:
            with suppress(ValueError):
                return {**call, "function": {**given, "arguments": json.loads(text or "{}")}}
    return call


def _checked_variables(variables: object) -> Mapping[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InvalidTypeError(f"template must be a dict of variables: {reprlib.repr(variables)}")
    if taken := sorted(variables.keys() & {"messages", "tools"}):
        raise InvalidValueError(f"{taken[0]!r} is not a template variable: pass it by itself")
    return variables


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _escaped(value: object, escape: Callable[[str], str]) -> Any:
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
