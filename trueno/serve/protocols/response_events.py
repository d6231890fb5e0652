"""The reply of `/v1/responses`: a list of items, whole or as numbered events."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from trueno.llm.text.results import Piece
from trueno.serve.errors import Refusal
from trueno.serve.exchange import Event
from trueno.serve.fields import Json
from trueno.serve.generation import Usage
from trueno.serve.protocols.blocks import Block, Blocks

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ClientTool(NamedTuple):
    name: str
    namespace: str | None
    #: Whether it takes one text, and not JSON.
    is_custom: bool = False

    @property
    def full_name(self) -> str:
        """What the model calls it."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class ResponseEvents:
    def __init__(self, model: str, settings: Json, tools: Mapping[str, ClientTool]) -> None:
        self._id, self._tools = secrets.token_hex(12), tools
        self._head: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **settings,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        self._blocks, self._numbers = Blocks(), count()

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Usage) -> Json:
        for piece in choices[0]:
            list(self._blocks.push(piece))
        return self._finished(usage)

    def opening(self, usage: Usage) -> Iterator[Event]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def add(self, choice: int, piece: Piece) -> Iterator[Event]:
        for step, block in self._blocks.push(piece):
            if step == "open":
                item = self._item(block, "in_progress")
                yield self._event("output_item.added", output_index=block.index, item=item)
            yield from (self._call_events if block.kind == "call" else self._text_events)(
                step, block
            )
            if step == "close":
                item = self._item(block, self._status(block))
                yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, usage: Usage) -> Iterator[Event]:
        response = self._finished(usage)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Iterator[Event]:
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        error = {"code": code, "message": str(refusal)}
        response = self._head | {"status": "failed", "output": [], "error": error}
        yield self._event("failed", response=response)

    def _text_events(self, step: str, block: Block) -> Iterator[Event]:
        place, kind = self._place(block) | {"content_index": 0}, _PART_TYPES[block.kind]
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if step == "open":
            yield self._event("content_part.added", **place, part=_part(block))
        elif step == "add":
            yield self._event(f"{kind}.delta", **place, delta=block.parts[-1], **logprobs)
        else:
            yield self._event(f"{kind}.done", **place, text=block.text, **logprobs)
            yield self._event("content_part.done", **place, part=_part(block))

    def _call_events(self, step: str, block: Block) -> Iterator[Event]:
        place, tool = self._place(block), self._tools[block.name]
        if tool.is_custom:
            if step == "close":
                yield self._event("custom_tool_call_input.delta", **place, delta=_input(block))
                yield self._event("custom_tool_call_input.done", **place, input=_input(block))
        elif step == "add":
            yield self._event("function_call_arguments.delta", **place, delta=block.parts[-1])
        elif step == "close":
            yield self._event(
                "function_call_arguments.done", **place, name=tool.name, arguments=block.text
            )

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: Block) -> Json:
        item_id = f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:04x}"
        return {"item_id": item_id, "output_index": block.index}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        content = [] if status == "in_progress" or block.kind == "call" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        tool = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": _input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    @property
    def _is_cut_short(self) -> bool:
        return self._blocks.last is not None and self._blocks.last.finish_reason == "length"

    def _status(self, block: Block) -> str:
        is_open = block is self._blocks.all[-1] and block.arguments is None
        return "incomplete" if self._is_cut_short and is_open else "completed"

    def _finished(self, usage: Usage) -> Json:
        response = self._head | {
            "status": "completed",
            "output": [self._item(block, self._status(block)) for block in self._blocks.all],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        if self._is_cut_short:
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        return response


def _part(block: Block) -> Json:
    part: Json = {"type": _PART_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _input(block: Block) -> str:
    """What a custom tool is given. Arguments of another shape go to it as they were written."""
    text = (block.arguments or {}).get("input")
    return text if isinstance(text, str) else block.text
