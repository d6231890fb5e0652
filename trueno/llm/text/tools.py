"""The tools of a request: checked, and put into a chat whose template has no place for them."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text.chat import checked
from trueno.llm.text.dialects import CallFormat, Schemas, call_format, reads

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, reply in this form, with its arguments as JSON:
{example}"""


@dataclass(frozen=True)
class Tools:
    form: CallFormat
    #: As the caller gave them. Empty if the model must call none.
    offered: Sequence[Mapping[str, Any]]
    #: Of those that may be called.
    schemas: Schemas
    required: bool
    parallel: bool
    #: Whether even a call that the model chooses to make is held to its schema.
    strict: bool

    @classmethod
    def of(cls, template: str, tools: object, choice: object, parallel: bool) -> Self:
        if not isinstance(tools, list | tuple):
            raise InvalidTypeError(f"tools must be a list, not {reprlib.repr(tools)}")
        functions = [_function(tool, index) for index, tool in enumerate(tools)]
        schemas = {f["name"]: _schema(f.get("parameters")) for f in functions}
        if len(schemas) < len(functions):
            raise InvalidValueError("two tools have the same name")
        match choice:
            case "none":
                tools, schemas = [], {}
            case "auto":
                pass
            case "required" if schemas:
                pass
            case str(name) | {"function": {"name": str(name)}} if name in schemas:
                schemas, parallel = {name: schemas[name]}, False
            case _:
                raise InvalidValueError(
                    'tool_choice must be "auto", "none" or, with tools, "required" or one of '
                    f"them, not {reprlib.repr(choice)}"
                )
        required = choice not in ("auto", "none")
        strict = any(function.get("strict") for function in functions)
        return cls(call_format(template), tools, schemas, required, parallel, strict)

    @property
    def openers(self) -> set[str]:
        starts = filter(None, (self.form.opener, *self.form.other_openers))
        return {start.replace("NAME", name) for start in starts for name in self.schemas}

    def fitted(self, template: str, messages: Sequence[object]) -> list[dict[str, Any]]:
        """`messages`, with whatever the template would leave out written into their text."""
        chat, is_described = checked(messages), reads(template, "tools")
        if not is_described or "tool_calls" not in template:
            chat = self._calls_as_text(chat)
        if self.offered and not is_described:
            note = _INSTRUCTIONS.format(
                tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.offered),
                example=self.form.written("the function's name", {}),
            )
            chat[0]["content"] = f"{note}\n\n{chat[0]['content']}"
        return chat

    def _calls_as_text(self, chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
        plain: list[dict[str, Any]] = []
        for message, previous in zip(chat, [{}, *chat], strict=False):
            calls = [self._written(call) for call in message.pop("tool_calls", ())]
            text = "\n".join(filter(None, [message.get("content"), *calls]))
            if message["role"] != "tool":
                plain.append(message | {"content": text})
                continue
            if (role := self.form.result_role) == "user":
                text = f"<tool_response>\n{text}\n</tool_response>"
            if previous.get("role") == "tool":  # Many templates insist that roles alternate.
                text = f"{plain.pop()['content']}\n{text}"
            plain.append({"role": role, "content": text})
        return plain

    def _written(self, call: Any) -> str:
        match call:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                return self.form.written(name, function.get("arguments", {}))
        raise InvalidTypeError(f"a tool call needs a function's name: {reprlib.repr(call)}")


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


def _schema(parameters: object) -> Mapping[str, Any]:
    if not parameters:
        return _NO_ARGUMENTS
    if isinstance(parameters, Mapping):
        schema = {"type": "object", **parameters}
        if schema["type"] == "object" and isinstance(schema.get("properties", {}), Mapping):
            return schema
    raise InvalidTypeError(
        f"a tool's parameters must be the JSON schema of an object, not {reprlib.repr(parameters)}"
    )
