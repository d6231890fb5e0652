"""Chats that some templates refuse or drop a part of, and the nearest chat that they show.

No template is known by name. Each quirk has a probe: a small chat of its kind. A template that
fails on the probe, or leaves out one of its words that start with `shown_`, has the quirk.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from trueno.llm.text.messages import Chat, Message, text_of


class Quirk(NamedTuple):
    probe: Chat
    #: Gives an equal chat if there is nothing to repair, and never changes its argument.
    repair: Callable[[Chat], Chat]

    def is_shown_in(self, prompt: str) -> bool:
        words = re.findall(r"shown_\w+", json.dumps(self.probe))
        # A template that takes only strings may print a list of parts as it stands.
        prints_parts = re.search(r"""['"]text['"]: ?['"]shown_""", prompt)
        return not prints_parts and all(word in prompt for word in words)


def said(role: str, content: object, **more: object) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def probe_call(number: int, name: str, arguments: object) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": f"probeid0{number}", "type": "function", "function": function}


def probe_tool(name: str, types: Mapping[str, str]) -> dict[str, Any]:
    fields = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": fields, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _with_descriptions(tool: Any) -> Any:
    """A tool with the fields that OpenAI's form lets it leave out, and some templates need."""
    match tool:
        case {"function": {**function}}:
            given = {key: value for key, value in function.items() if value is not None}
            empty = {"type": "object", "properties": {}}
            return {**tool, "function": {"description": "", "parameters": empty} | given}
    return tool


def _defaults_as_text(part: Any) -> Any:
    """gpt-oss's template adds the default of a choice to a string, whatever its type."""
    if isinstance(part, list):
        return [*map(_defaults_as_text, part)]
    if not isinstance(part, Mapping):
        return part
    changed = {key: _defaults_as_text(value) for key, value in part.items()}
    is_choice = any(isinstance(part.get(key), list) for key in ("enum", "oneOf"))
    if is_choice and not isinstance(part.get("default", ""), str):
        changed["default"] = json.dumps(part["default"])
    return changed


def _renamed(old: str, new: str, chat: Chat) -> Chat:
    return [message | {"role": new} if message["role"] == old else message for message in chat]


def _merged(first: dict[str, Any], second: Message) -> dict[str, Any]:
    text = "\n\n".join(filter(None, [text_of(first), text_of(second)]))
    return {**first, **second, "role": first["role"], "content": text}


def _merge_neighbours(first: str, second: str, chat: Chat) -> Chat:
    merged: Chat = []
    for message in chat:
        is_pair = merged and (merged[-1]["role"], message["role"]) == (first, second)
        if is_pair and "tool_calls" not in merged[-1]:
            merged[-1] = _merged(merged[-1], message)
        else:
            merged.append(message)
    return merged


def _later_systems_as_users(chat: Chat) -> Chat:
    """They keep their place, so that the turns before them are still found in the cache."""
    return chat[:1] + _renamed("system", "user", chat[1:])


def _systems_as_users_before_results(chat: Chat) -> Chat:
    """Mistral's older templates write the system message only into a last turn of the user's."""
    return _renamed("system", "user", chat) if chat and chat[-1]["role"] == "tool" else chat


def _user_first(chat: Chat) -> Chat:
    first = next((at for at, message in enumerate(chat) if message["role"] != "system"), None)
    if first is None or chat[first]["role"] != "assistant":
        return chat
    return [*chat[:first], said("user", ""), *chat[first:]]


def _with_reasoning(chat: Chat) -> Chat:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in chat]


def _with_a_user(chat: Chat) -> Chat:
    is_only_system = all(message["role"] == "system" for message in chat)
    return [*chat, said("user", "")] if is_only_system else chat


def _without_empty_replies(chat: Chat) -> Chat:
    """A last one is there to be continued."""
    kept = [m for m in chat[:-1] if m["role"] != "assistant" or "tool_calls" in m or m["content"]]
    return kept + chat[-1:]


def _each_call(change: Callable[[Any], Any], chat: Chat) -> Chat:
    return [
        m | {"tool_calls": [*map(change, m["tool_calls"])]} if "tool_calls" in m else m
        for m in chat
    ]


def _arguments_as_json(call: Any) -> Any:
    match call:
        case {"function": {"arguments": {**arguments}} as function}:
            text = json.dumps(arguments, ensure_ascii=False)
            return {**call, "function": {**function, "arguments": text}}
    return call


def _arguments_as_object(call: Any) -> Any:
    """Those of a call that was cut short are no JSON."""
    match call:
        case {"function": {"arguments": arguments} as function} if not isinstance(arguments, dict):
            return {**call, "function": {**function, "arguments": {"arguments": arguments}}}
    return call


def _with_short_ids(chat: Chat) -> Chat:
    """Mistral's templates take only nine letters and digits, which other servers' ids are not."""

    def shortened(key: str, holder: Any) -> Any:
        given = holder.get(key) if isinstance(holder, dict) else None
        if not isinstance(given, str) or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return holder
        return holder | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    results = [shortened("tool_call_id", message) for message in chat]
    return _each_call(partial(shortened, "id"), results)


def _preambles_as_reasoning(chat: Chat) -> Chat:
    def moved(message: dict[str, Any]) -> dict[str, Any]:
        if not all(message.get(key) for key in ("tool_calls", "content", "reasoning_content")):
            return message
        reasoning = f"{message['reasoning_content']}\n\n{text_of(message)}"
        return message | {"content": "", "thinking": reasoning, "reasoning_content": reasoning}

    return [*map(moved, chat)]


def _one_call_a_turn(chat: Chat) -> Chat:
    """Each call of a message gets a turn of its own, and its result right after that."""
    turns: Chat = []
    at = 0
    while at < len(chat):
        message, at = chat[at], at + 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while at < len(chat) and chat[at]["role"] == "tool":
            results.append(chat[at])
            at += 1
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = said("assistant", "")
            if results:
                turns.append(results.pop(_place_of_result(call, results)))
        turns += results
    return turns


def _place_of_result(call: object, results: Chat) -> int:
    """By the call's id, or else in order."""
    ids = [result.get("tool_call_id") for result in results]
    wanted = call.get("id") if isinstance(call, Mapping) else None
    return ids.index(wanted) if wanted in ids else 0


def _parts_as_lines(is_meant: Callable[[str], bool], chat: Chat) -> Chat:
    return [
        m | {"content": text_of(m)} if is_meant(m["role"]) and "content" in m else m for m in chat
    ]


PROBE_TOOLS = [probe_tool("look", {"word": "string"})]

_ASK, _ANSWER = said("user", "Hello."), said("assistant", "Yes.")
_USER, _SYSTEM = said("user", "shown_user"), said("system", "shown_system")
_LATER_SYSTEM = said("system", "shown_later")
_DEVELOPERS = [said("developer", "shown_first"), _ASK, _ANSWER, said("developer", "shown_later")]
_CALL = said("assistant", "", tool_calls=[probe_call(1, "look", {"word": "a"})])
_CALLS = [probe_call(number, "look", {"word": f"shown_{number}"}) for number in (1, 2)]
_RESULT = said("tool", "Done.", tool_call_id="probeid01", name="look")
_CUT_CALL = _CALL | {"tool_calls": [probe_call(1, "look", '{"word')]}
_FOREIGN_CALL = _CALL | {"tool_calls": [probe_call(1, "look", {}) | {"id": "another_servers_id"}]}
_PARTS = [{"type": "text", "text": text} for text in ("shown_first", "shown_second")]
_PARTS_BY_ROLE = {
    "system": [said("system", _PARTS), _ASK],
    "assistant": [_ASK, said("assistant", _PARTS), _ASK],
    "tool": [_ASK, _CALL, _RESULT | {"content": _PARTS}],
}

SEVERAL_CALLS = Quirk([_ASK, _CALL | {"tool_calls": _CALLS}], _one_call_a_turn)

_CHOICE = {"properties": {"size": {"type": "integer", "enum": [1, 2], "default": 1}}}
#: A tool that some templates fail on, and what repairs any tool of its kind.
TOOL_QUIRKS = (
    ({"name": "look"}, _with_descriptions),
    ({"name": "look", "description": "A tool.", "parameters": _CHOICE}, _defaults_as_text),
)

#: In the order of their repairs. A probe gets those of the quirks before it.
QUIRKS = (
    Quirk([_ASK, _ANSWER, _ASK], _with_reasoning),
    Quirk([_ASK, _CUT_CALL, _RESULT], partial(_each_call, _arguments_as_object)),
    Quirk([_ASK, _CALL, _RESULT], partial(_each_call, _arguments_as_json)),
    Quirk([_ASK, said("assistant", ""), _ASK], _without_empty_replies),
    Quirk(_DEVELOPERS, partial(_renamed, "developer", "system")),
    Quirk([_SYSTEM, _LATER_SYSTEM, _ASK], partial(_merge_neighbours, "system", "system")),
    Quirk([_SYSTEM, _ASK, _ANSWER, _LATER_SYSTEM, _ASK], _later_systems_as_users),
    Quirk([_SYSTEM, _ASK], partial(_renamed, "system", "user")),
    Quirk([_SYSTEM], _with_a_user),
    Quirk([_ASK, _FOREIGN_CALL], _with_short_ids),
    Quirk([_SYSTEM, _ASK, _CALL, _RESULT], _systems_as_users_before_results),
    Quirk([_USER, said("user", "shown_later")], partial(_merge_neighbours, "user", "user")),
    Quirk(
        [_ASK, said("assistant", "shown_first"), said("assistant", "shown_later"), _ASK],
        partial(_merge_neighbours, "assistant", "assistant"),
    ),
    Quirk([said("assistant", "shown_greeting"), _ASK], _user_first),
    Quirk(
        [_ASK, _CALL | {"content": "So.", "thinking": "Hm.", "reasoning_content": "Hm."}, _RESULT],
        _preambles_as_reasoning,
    ),
    SEVERAL_CALLS,
    Quirk([_ASK, _CALL, _RESULT, _USER], partial(_merge_neighbours, "tool", "user")),
    *(
        Quirk(probe, partial(_parts_as_lines, role.__eq__))
        for role, probe in _PARTS_BY_ROLE.items()
    ),
    # A role that has no probe of its own goes by the user's.
    Quirk(
        [said("user", _PARTS)], partial(_parts_as_lines, lambda role: role not in _PARTS_BY_ROLE)
    ),
)
