"""Chat messages to the text of a prompt, through the Jinja template in a model's file."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.optional import require
from trueno.llm.text.messages import Chat, Message, checked, text_of
from trueno.llm.text.quirks import PROBE_TOOLS, QUIRKS, TOOL_QUIRKS, Quirk, said

# Marks the end of a message that is to be continued. No valid text holds a lone surrogate.
_CUT = "\udffe"


def _unchanged(text: str, role: str = "") -> str:
    return text


class ChatTemplate:
    """A template with the variables, functions and whitespace rules that transformers gives it."""

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        require("jinja2", "a chat template")
        from trueno.llm.text.template_sandbox import SandboxedTemplate

        self.source = source
        #: Whether it has a quirk, by the quirk's place in `QUIRKS`, once a chat has needed to know.
        self._quirks: dict[int, bool] = {}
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
        escape: Callable[..., str] = _unchanged,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for `messages`. Each string goes through `escape`, with its message's role.

        `template` holds further variables, such as `enable_thinking`.
        """
        try:
            chat = [_escaped(m, _unchanged) for m in checked(messages)]
            chat = [_escaped(m, partial(escape, role=m["role"])) for m in self.repaired(chat)]
            if isinstance(tools, list | tuple):
                for repair in self._tool_repairs:
                    tools = [*map(repair, _escaped(tools, _unchanged))]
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
        chat[-1]["content"] = text_of(chat[-1]) + _CUT + " "
        prompt, cut, rest = self._render(chat, variables).rpartition(_CUT)
        if not cut:
            raise InvalidValueError("the chat template leaves out the message to continue")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # As the template trims.

    def has(self, quirk: Quirk) -> bool:
        place = QUIRKS.index(quirk)
        if place not in self._quirks:
            probe = self.repaired(quirk.probe, QUIRKS[:place])
            has_calls = any("tool_calls" in message for message in probe)
            prompt = self._tried(probe, PROBE_TOOLS if has_calls else None)
            self._quirks[place] = prompt is None or not quirk.is_shown_in(prompt)
        return self._quirks[place]

    def repaired(self, chat: Chat, quirks: Sequence[Quirk] = QUIRKS) -> Chat:
        for quirk in quirks:
            repaired = quirk.repair(chat)
            if repaired != chat and self.has(quirk):
                chat = repaired
        return chat

    @cached_property
    def _tool_repairs(self) -> list[Callable[[Any], Any]]:
        chat = [said("user", "Hello.")]
        return [
            repair
            for function, repair in TOOL_QUIRKS
            if self._tried(chat, [{"type": "function", "function": function}]) is None
        ]

    def _tried(self, chat: Chat, tools: object) -> str | None:
        variables = self._variables | {"add_generation_prompt": True, "tools": tools}
        try:
            return self._render(chat, variables)
        except InvalidValueError:
            return None

    def _render(self, chat: Chat, variables: dict[str, Any]) -> str:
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


def _checked_variables(variables: object) -> Mapping[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InvalidTypeError(f"template must be a dict of variables: {reprlib.repr(variables)}")
    if taken := sorted(variables.keys() & {"messages", "tools"}):
        raise InvalidValueError(f"{taken[0]!r} is not a template variable: pass it by itself")
    return variables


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
