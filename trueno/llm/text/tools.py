"""The tools of a request: checked, and put into a chat whose template has no place for them."""

import json
import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text.dialects import Dialect
from trueno.llm.text.messages import Chat, checked, text_of
from trueno.llm.text.schemas import Parameter, Schema, branches

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, reply in this form, with its arguments{as_json}:
{example}"""
_GUESS_WARNING = (
    "the chat template shows no form of tool call that trueno can learn, so calls are expected as "
    "JSON in <tool_call> tags; the model may write them otherwise, or not at all"
)


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    #: Whether its arguments must fit the schema, and not only be well formed.
    is_held: bool

    @cached_property
    def shapes(self) -> list[Schema]:
        """The objects that its arguments may be. Nearly always there is one."""
        return branches(self.schema, self.schema)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        fields: dict[str, object] = {}
        for shape in self.shapes:
            listed, required = shape.get("properties"), shape.get("required")
            fields |= listed if isinstance(listed, Mapping) else {}
            for key in required if isinstance(required, list) else ():
                fields.setdefault(str(key), {})
        return {key: Parameter.of(schema, self.schema) for key, schema in fields.items()}


@dataclass(frozen=True)
class Tools:
    dialect: Dialect
    #: As the caller gave them. Empty if the model must call none.
    offered: Sequence[Mapping[str, Any]]
    #: Those that may be called, by name.
    allowed: Mapping[str, Tool]
    required: bool
    parallel: bool

    @classmethod
    def of(cls, dialect: Dialect, tools: object, choice: object, parallel: bool) -> Self:
        if not isinstance(tools, list | tuple):
            raise InvalidTypeError(f"tools must be a list, not {reprlib.repr(tools)}")
        given = [_function(tool, index) for index, tool in enumerate(tools)]
        functions = {function["name"]: function for function in given}
        if len(functions) < len(given):
            raise InvalidValueError("two tools have the same name")
        schemas = {name: _schema(one.get("parameters")) for name, one in functions.items()}
        names, required, is_single = _chosen(choice, list(functions))
        allowed = {
            name: Tool(name, schemas[name], required or bool(functions[name].get("strict")))
            for name in names
        }
        if allowed and dialect.is_guess:
            warnings.warn(_GUESS_WARNING, RuntimeWarning, stacklevel=2)
        return cls(dialect, tools if allowed else [], allowed, required, parallel and not is_single)

    def openers(self, in_reasoning: bool) -> set[str]:
        """What starts a call. Reasoning may speak of the tags, so there it takes a tool's name."""
        forms = [spelling for form in self.dialect.forms for spelling in form.spellings]
        if in_reasoning:
            return {f.named_opener(name) for f in forms if f.opener for name in self.allowed}
        return {form.opener_for(name) for form in forms for name in self.allowed}

    def fitted(self, messages: Sequence[object]) -> Chat:
        """`messages`, with whatever the template would leave out written into their text."""
        chat, form = checked(messages), self.dialect.forms[0]
        if not self.dialect.shows_calls:
            chat = self._calls_as_text(chat)
        if self.offered and not self.dialect.describes_tools:
            note = _INSTRUCTIONS.format(
                tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.offered),
                as_json="" if form.tags else " as JSON",
                example=form.written("the function's name", {"key": "value"} if form.tags else {}),
            )
            chat[0]["content"] = f"{note}\n\n{text_of(chat[0])}"
        return chat

    def _calls_as_text(self, chat: Chat) -> Chat:
        plain: Chat = []
        for message, previous in zip(chat, [{}, *chat], strict=False):
            if calls := [self._written(call) for call in message.pop("tool_calls", ())]:
                message["content"] = "\n".join(filter(None, [text_of(message), *calls]))
            if message["role"] != "tool":
                plain.append(message)
                continue
            text = text_of(message)
            if (role := self.dialect.result_role) == "user":
                text = f"<tool_response>\n{text}\n</tool_response>"
            if previous.get("role") == "tool":  # Many templates insist that roles alternate.
                text = f"{plain.pop()['content']}\n{text}"
            plain.append({"role": role, "content": text})
        return plain

    def _written(self, call: Any) -> str:
        match call:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                return self.dialect.forms[0].written(name, function.get("arguments", {}))
        raise InvalidTypeError(f"a tool call needs a function's name: {reprlib.repr(call)}")


def _chosen(choice: object, names: list[str]) -> tuple[list[str], bool, bool]:
    """The tools that `tool_choice` allows, whether a call is required, and whether only one."""
    match choice:
        case "none":
            return [], False, False
        case "auto":
            return names, False, False
        case "required" if names:
            return names, True, False
        case str(name) | {"function": {"name": str(name)}} if name in names:
            return [name], True, True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
            allowed = [_function(tool, index)["name"] for index, tool in enumerate(some)]
            if set(allowed) <= set(names):
                return _chosen(mode, allowed)
    raise InvalidValueError(
        'tool_choice must be "auto", "none" or, with tools, "required", one of them, or some of '
        f"them as allowed_tools, not {reprlib.repr(choice)}"
    )


def _function(tool: object, index: int) -> Mapping[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not _NAME.fullmatch(name):
                raise InvalidValueError(
                    f"the name of tool {index} must be up to 128 letters, digits, dots, dashes and "
                    f"underscores, not {reprlib.repr(name)}"
                )
            return dict(function)
    raise InvalidTypeError(
        f'tool {index} must be {{"type": "function", "function": {{"name": ..., "parameters": '
        f"...}}}}, not {reprlib.repr(tool)}"
    )


def _schema(parameters: object) -> Schema:
    if not parameters:
        return _NO_ARGUMENTS
    if isinstance(parameters, Mapping):
        schema = {"type": "object", **parameters}
        if schema["type"] == "object" and isinstance(schema.get("properties", {}), Mapping):
            return schema
    raise InvalidTypeError(
        f"a tool's parameters must be the JSON schema of an object, not {reprlib.repr(parameters)}"
    )
