"""OpenAI's `/v1/responses`, read as a chat. It keeps no state, so a request brings every turn."""

from trueno.llm.model import Model
from trueno.serve.fields import Fields, Json
from trueno.serve.generation import Reply, Request
from trueno.serve.models import Served
from trueno.serve.protocols.options import (
    chat_options,
    function_call,
    function_tool,
    hold_to_format,
    system_for_developer,
)
from trueno.serve.protocols.response_events import ClientTool, ResponseEvents

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_NO_STATE = "is not supported: this server stores nothing, so send every turn as input"
#: They change nothing for a server that stores nothing and runs no tool.
_IGNORED = ("stream_options", "max_tool_calls", "truncation", "client_metadata")
#: A custom tool takes one text. To the model it is a function with one argument.
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def read(served: Served[Model], fields: Fields) -> tuple[Request, Reply]:
    for name in _STATEFUL:
        if fields.take(name, object) is not None:
            fields.refuse(name, _NO_STATE)
    if "message.output_text.logprobs" in fields.take("include", list, []):
        fields.refuse("include", "cannot have logprobs here; ask /v1/chat/completions for them")
    # A response repeats the settings of its request.
    settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True} | fields.peek(
        *("instructions", "tools", "tool_choice", "parallel_tool_calls", "metadata"),
        *("temperature", "top_p", "max_output_tokens", "reasoning", "text"),
    )
    instructions = fields.take("instructions", str)
    chat: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in fields.objects("input", from_text=lambda text: {"role": "user", "content": text}):
        _add_item(chat, item)
    if not chat:
        fields.refuse("input", "is missing")
    known: dict[str, ClientTool] = {}
    tools = _tools(fields, known)
    options = chat_options(
        served, fields, chat, tools, fields.inner("reasoning").take("effort", str)
    )
    hold_to_format(options, fields.inner("text").inner("format"))
    options["tool_choice"] = _tool_choice(fields)
    options["parallel_tool_calls"] = fields.take("parallel_tool_calls", bool)
    stream = fields.take("stream", bool, False)
    fields.finish(*_IGNORED)
    return Request([chat], options, stream), ResponseEvents(served.name, settings, known)


def _add_item(chat: list[Json], item: Fields) -> None:
    match kind := item.take("type", str, "message"):
        case "message":
            role = system_for_developer(item.need("role", str))
            if role not in ("system", "user", "assistant"):
                item.refuse("role", "must be system, developer, user or assistant")
            if role == "assistant":
                _reply(chat, "content")["content"] = _parts(item, "content")
            else:
                chat.append({"role": role, "content": _parts(item, "content")})
        case "reasoning":
            parts = item.objects("content") or item.objects("summary")
            if text := "\n\n".join(part.need("text", str) for part in parts):
                _reply(chat, "content", "reasoning_content")["reasoning_content"] = text
        case "function_call" | "custom_tool_call":
            is_custom = kind == "custom_tool_call"
            given = {"input": item.need("input", str)} if is_custom else item.need("arguments", str)
            call = function_call(item.need("call_id", str), _tool_of(item).full_name, given)
            _reply(chat).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            call_id = item.need("call_id", str)
            chat.append(
                {"role": "tool", "tool_call_id": call_id, "content": _parts(item, "output")}
            )
        case "item_reference":
            item.refuse("type", f"item_reference {_NO_STATE}")
        case _:
            item.refuse("type", f"{kind[:80]!r} is not supported")


def _reply(chat: list[Json], *without: str) -> Json:
    """The items of one reply make one message, unless that has one of these fields already."""
    if not chat or chat[-1]["role"] != "assistant" or any(chat[-1].get(key) for key in without):
        chat.append({"role": "assistant", "content": ""})
    return chat[-1]


def _parts(item: Fields, name: str) -> list[Json]:
    parts: list[Json] = []
    for part in item.objects(name, from_text=lambda text: {"type": "text", "text": text}):
        match kind := part.need("type", str):
            case "text" | "input_text" | "output_text":
                parts.append({"type": "text", "text": part.need("text", str)})
            case "refusal":
                parts.append({"type": "text", "text": part.need("refusal", str)})
            case "input_image":
                parts.append(
                    {"type": "image_url", "image_url": {"url": part.need("image_url", str)}}
                )
            case _:
                part.refuse("type", f"{kind[:80]!r} is not supported")
    return parts


def _tool_of(item: Fields) -> ClientTool:
    return ClientTool(item.need("name", str), item.take("namespace", str))


def _tools(
    fields: Fields, known: dict[str, ClientTool], namespace: str | None = None
) -> list[Json]:
    """Those that a client runs, each noted in `known`. Only OpenAI can run the other kinds."""
    tools = []
    for tool in fields.objects("tools"):
        kind = tool.need("type", str)
        if kind == "namespace":
            tools += _tools(tool, known, tool.need("name", str))
        elif kind in ("function", "custom"):
            one = ClientTool(tool.need("name", str), namespace, is_custom=kind == "custom")
            known[one.full_name] = one
            parameters = _text_input(tool) if one.is_custom else tool.take("parameters", dict)
            tools.append(function_tool(one.full_name, tool, parameters))
    return tools


def _text_input(tool: Fields) -> Json:
    """A custom tool's grammar is shown to the model, and not enforced."""
    if grammar := tool.inner("format").take("definition", str):
        text = {"type": "string", "description": f"Text in this grammar:\n{grammar}"}
        return _ONE_TEXT | {"properties": {"input": text}}
    return _ONE_TEXT


def _tool_choice(fields: Fields) -> object:
    if not isinstance(fields.peek("tool_choice").get("tool_choice"), dict):
        return fields.take("tool_choice", str)
    choice = fields.inner("tool_choice")
    match choice.need("type", str):
        case "function" | "custom":
            return {"function": {"name": _tool_of(choice).full_name}}
        case "allowed_tools":
            some = _tools(choice, {})
            return {"allowed_tools": {"mode": choice.take("mode", str, "auto"), "tools": some}}
    choice.refuse("type", "must be function, custom or allowed_tools")
