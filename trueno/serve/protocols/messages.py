"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import re
import secrets
from collections.abc import Iterator, Sequence

from trueno.llm.model import Model
from trueno.llm.text.lengths import TooLongError
from trueno.llm.text.prompts import frame
from trueno.llm.text.results import Piece
from trueno.serve.errors import Refusal
from trueno.serve.exchange import Event
from trueno.serve.fields import Fields, Json
from trueno.serve.generation import Reply, Request, Usage
from trueno.serve.models import Served
from trueno.serve.protocols.blocks import Block, Blocks
from trueno.serve.protocols.options import (
    chat_options,
    function_call,
    function_tool,
    hold_to_format,
)
from trueno.serve.tokens import most_counted

#: They steer Anthropic's own machines, caches and bills.
_IGNORED = (
    *("cache_control", "context_management", "container", "diagnostics"),
    *("inference_geo", "speed", "billing_policy", "fallbacks", "server_timeout_minutes"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
# Claude Code starts its system prompt with a stamp that changes in each request. Left in, it would
# keep every earlier turn from being found in the cache.
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:( ?\w+=[^;\s]*;)*\s*")


def read(served: Served[Model], fields: Fields) -> tuple[Request, Reply]:
    chat = _system(fields)
    for message in fields.objects("messages"):
        chat += _turns(message)
    if not chat:
        fields.refuse("messages", "is missing")
    tools = [
        function_tool(tool.need("name", str), tool, tool.take("input_schema", dict))
        for tool in fields.objects("tools")
        if tool.take("type", str, "custom") == "custom"  # The other kinds are Anthropic's own.
    ]
    output, thinking = fields.inner("output_config"), fields.inner("thinking")
    effort, thinks = output.take("effort", str), thinking.take("type", str)
    if thinks:
        effort = "none" if thinks == "disabled" else effort or "medium"
    options = chat_options(served, fields, chat, tools, effort)
    if (budget := thinking.take("budget_tokens", int)) is not None:
        options["max_reasoning_tokens"] = budget
    for form in (output.inner("format"), fields.inner("output_format")):
        hold_to_format(options, form)
    options |= _tool_choice(fields.inner("tool_choice"))
    # A last message of the assistant's is the beginning of its answer.
    options["continue_final_message"] = chat[-1]["role"] == "assistant"
    stream = fields.take("stream", bool, False)
    fields.finish(*_IGNORED)
    return Request([chat], options, stream), _Reply(served.name)


def count_tokens(served: Served[Model], fields: Fields) -> Json:
    request, _ = read(served, fields)
    limit = most_counted(served.model)
    try:
        framed = frame(served.model.tokenizer, request.prompts[0], request.options, limit)
    except TooLongError:
        fields.refuse("messages", f"has more than the limit of {limit:,} tokens")
    return {"input_tokens": len(framed.ids)}


def _system(fields: Fields) -> list[Json]:
    texts = [_BILLING_STAMP.sub("", block.need("text", str)) for block in _blocks(fields, "system")]
    text = "\n\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []


def _blocks(fields: Fields, name: str) -> list[Fields]:
    return fields.objects(name, from_text=lambda text: {"type": "text", "text": text})


def _turns(message: Fields) -> list[Json]:
    """The results of tools, each a message of its own, and then the rest."""
    role = message.need("role", str)
    if role not in ("user", "assistant", "system"):
        message.refuse("role", "must be user, assistant or system")
    results, parts, calls, thoughts = [], [], [], []
    for block in _blocks(message, "content"):
        match kind := block.need("type", str):
            case "tool_result":
                results.append(_result(block))
            case "tool_use":
                call_id, name = block.need("id", str), block.need("name", str)
                calls.append(function_call(call_id, name, block.take("input", dict, {})))
            case "thinking":
                thoughts.append(block.need("thinking", str))
            case "redacted_thinking":
                pass
            case _:
                parts.append(_part(block, kind))
    turn = {"role": role, "content": parts, "tool_calls": calls}
    if thoughts:
        turn["reasoning_content"] = "\n\n".join(thoughts)
    return results if results and not (parts or calls) else [*results, turn]


def _result(block: Fields) -> Json:
    parts = [_part(part, part.need("type", str)) for part in _blocks(block, "content")]
    if block.take("is_error", bool):
        parts.insert(0, {"type": "text", "text": "The call failed."})
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts}


def _part(block: Fields, kind: str) -> Json:
    if kind == "text":
        return {"type": "text", "text": block.need("text", str)}
    source = block.inner("source")
    if kind == "document" and source.take("type", str) == "text":
        return {"type": "text", "text": source.need("data", str)}
    if kind != "image":
        block.refuse("type", f"{kind[:80]!r} is not supported")
    url = source.take("url", str)
    url = url or f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_choice(choice: Fields) -> Json:
    kind = choice.take("type", str, "auto")
    if kind != "tool" and kind not in _CHOICES:
        choice.refuse("type", "must be auto, any, tool or none")
    return {
        "tool_choice": _CHOICES.get(kind) or {"function": {"name": choice.need("name", str)}},
        "parallel_tool_calls": not choice.take("disable_parallel_tool_use", bool),
    }


class _Reply:
    def __init__(self, model: str) -> None:
        self._blocks = Blocks()
        self._head: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Usage) -> Json:
        for piece in choices[0]:
            list(self._blocks.push(piece))
        # This protocol has no way to give the arguments of a call that was cut short.
        blocks = [b for b in self._blocks.all if b.kind != "call" or b.arguments is not None]
        content = [*map(_content, blocks)]
        return self._head | {"content": content, **self._ending(), "usage": _usage(usage)}

    def opening(self, usage: Usage) -> Iterator[Event]:
        message: Json = self._head | {"content": [], **self._ending(), "usage": _usage(usage)}
        yield {"type": "message_start", "message": message}

    def add(self, choice: int, piece: Piece) -> Iterator[Event]:
        for step, block in self._blocks.push(piece):
            place = {"index": block.index}
            if step == "open":
                yield {"type": "content_block_start", **place, "content_block": _content(block)}
            elif step == "add":
                yield {"type": "content_block_delta", **place, "delta": _delta(block)}
            else:
                yield {"type": "content_block_stop", **place}

    def closing(self, usage: Usage) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def failure(self, refusal: Refusal) -> list[Event]:
        return [refusal.anthropic_body]

    def _ending(self) -> Json:
        last = self._blocks.last
        if last and last.finish_reason == "stop" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        reason = _STOP_REASONS[last.finish_reason] if last and last.finish_reason else None
        return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = block.arguments or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block) -> Json:
    kind, key = {
        "reasoning": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "call": ("input_json_delta", "partial_json"),
    }[block.kind]
    return {"type": kind, key: block.parts[-1]}


def _usage(usage: Usage) -> Json:
    """Here the tokens that were read from the cache are no part of the input's."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
    }
