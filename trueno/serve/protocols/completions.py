"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from trueno.llm.model import Model
from trueno.llm.text.messages import picture_parts
from trueno.llm.text.results import Piece
from trueno.serve.errors import Refusal
from trueno.serve.exchange import Event
from trueno.serve.fields import Fields, Json
from trueno.serve.generation import Reply, Request, Usage
from trueno.serve.models import Served
from trueno.serve.protocols.choices import ChatChoice, TextChoice
from trueno.serve.protocols.options import (
    chat_options,
    check_length,
    hold_to_format,
    sampling_options,
    system_for_developer,
)

#: `n`, times the number of prompts.
MAX_CHOICES = 128

_ROLES = ("system", "developer", "user", "assistant", "tool")
_DONE = "[DONE]"


def read_chat(served: Served[Model], fields: Fields) -> tuple[Request, Reply]:
    messages = fields.need("messages", list)
    if not messages or not all(type(m) is dict and m.get("role") in _ROLES for m in messages):
        fields.refuse("messages", f"must list objects with a role of {', '.join(_ROLES)}")
    if any(part["type"] != "image_url" for part in picture_parts(messages)):
        # The library would take a path there.
        fields.refuse("messages", "may give a picture only as an image_url with a data: URL")
    messages = [m | {"role": system_for_developer(m["role"])} for m in messages]
    options = chat_options(
        served, fields, messages, fields.take("tools", list, []), _effort(fields)
    )
    if (add := fields.take("add_generation_prompt", bool)) is not None:
        options["template"]["add_generation_prompt"] = add
    top = fields.take("top_logprobs", int)
    if fields.take("logprobs", bool):
        options["logprobs"] = top or 0
    elif top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    options |= {
        "tool_choice": fields.take("tool_choice", object),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool),
        "continue_final_message": fields.take("continue_final_message", bool),
    }
    return _translated(served, fields, [messages], options, ChatChoice, [""])


def read_text(served: Served[Model], fields: Fields) -> tuple[Request, Reply]:
    model, prompts = served.model, fields.prompts("prompt", MAX_CHOICES)
    options = sampling_options(fields, {"max_tokens": 16, **served.defaults})
    options |= {"template": None, "logprobs": fields.take("logprobs", int)}
    options |= {
        "suffix": fields.take("suffix", str) or None,
        "special": fields.take("special", bool),
    }
    for prompt in prompts:
        check_length(model, "prompt", prompt)
    echoes = [""] * len(prompts)
    if fields.take("echo", bool):
        if options["logprobs"] is not None:
            fields.refuse("echo", "is not supported together with logprobs")
        echoes = [p if isinstance(p, str) else model.tokenizer.decode(p) for p in prompts]
    # An editor that sends no suffix writes the model's tokens for one into its prompt.
    if options["special"] is None and options["suffix"] is None:
        encode = model.tokenizer.encode_editor_prompt
        prompts = [encode(p, model.context) if isinstance(p, str) else p for p in prompts]
    return _translated(served, fields, prompts, options, TextChoice, echoes)


def _effort(fields: Fields) -> str | None:
    """Ollama's clients send `think`, which is a switch or an effort."""
    think = fields.take("think", object)
    if isinstance(think, bool):
        think = "medium" if think else "none"
    if not isinstance(think, str | None):
        fields.refuse("think", "must be true, false or an effort")
    return fields.take("reasoning_effort", str) or think


def _translated(
    served: Served[Model],
    fields: Fields,
    prompts: list[Any],
    options: Json,
    form: type[ChatChoice | TextChoice],
    echoes: list[str],
) -> tuple[Request, Reply]:
    hold_to_format(options, fields.inner("response_format"), schema_in="json_schema")
    n = fields.count("n", 1, MAX_CHOICES // len(prompts)) or 1
    stream = fields.take("stream", bool, False)
    include_usage = fields.inner("stream_options").take("include_usage", bool, False)
    fields.finish()
    head = {
        "id": f"{form.prefix}-{secrets.token_hex(12)}",
        "object": form.chunk_kind if stream else form.kind,
        "created": int(time.time()),
        "model": served.name,
    }
    choices = [form(served.model.tokenizer, echo) for echo in echoes for _ in range(n)]
    has_logprobs = options.get("logprobs") is not None
    return Request(prompts, options, stream, n), _Reply(head, choices, has_logprobs, include_usage)


class _Reply:
    def __init__(
        self,
        head: Json,
        choices: Sequence[ChatChoice | TextChoice],
        has_logprobs: bool,
        include_usage: bool,
    ) -> None:
        self._head, self._choices = head, choices
        self._has_logprobs, self._include_usage = has_logprobs, include_usage

    def whole(self, choices: Sequence[Sequence[Piece]], usage: Usage) -> Json:
        written = [
            {
                "index": index,
                **self._choices[index].whole(pieces, self._has_logprobs),
                "finish_reason": pieces[-1].finish_reason,
            }
            for index, pieces in enumerate(choices)
        ]
        return self._head | {"choices": written, "usage": _usage(usage)}

    def opening(self, usage: Usage) -> Iterator[Event]:
        for index, choice in enumerate(self._choices):
            if opening := choice.opening():
                yield self._chunk(index, opening, None)

    def add(self, choice: int, piece: Piece) -> Iterator[Event]:
        news = (piece.text, piece.reasoning, piece.tool_call_deltas, piece.logprob)
        if any(news) or piece.finish_reason:
            yield self._chunk(choice, self._choices[choice].chunk(piece), piece.finish_reason)

    def closing(self, usage: Usage) -> Iterator[Event]:
        if self._include_usage:
            yield self._head | {"choices": [], "usage": _usage(usage)}
        yield _DONE

    def failure(self, refusal: Refusal) -> list[Event]:
        return [refusal.openai_body, _DONE]

    def _chunk(self, index: int, part: Json, reason: str | None) -> Json:
        chunk = self._head | {"choices": [{"index": index, **part, "finish_reason": reason}]}
        return chunk | {"usage": None} if self._include_usage else chunk


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
