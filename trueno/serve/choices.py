"""One choice of a response in OpenAI's form, whole or chunk by chunk."""

import json
from collections.abc import Sequence
from typing import Any

from trueno.llm.text.results import Completion, Piece, TokenLogprob, ToolCall
from trueno.llm.text.tokenizer import Tokenizer

Json = dict[str, Any]

#: OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


class ChatChoice:
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        self._tokenizer = tokenizer
        self._calls = 0

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, piece: Piece) -> Json:
        calls = [{"index": i, **_call(c)} for i, c in enumerate(piece.tool_calls, self._calls)]
        self._calls += len(calls)
        delta = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        return {
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": self._logprobs([piece.logprob]) if piece.logprob else None,
        }

    def whole(self, done: Completion) -> Json:
        message: Json = {"role": "assistant", "content": done.text, "refusal": None}
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        if done.tool_calls:
            message |= {"content": done.text or None, "tool_calls": [*map(_call, done.tool_calls)]}
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        return {"message": message, "logprobs": logprobs}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        content = [
            self._entry(one.token, one.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in one.top.items()]}
            for one in logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": _spelled(raw), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}


class TextChoice:
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        self._tokenizer, self._echo = tokenizer, echo
        self._decoder, self._offset = tokenizer.text_stream(), 0

    def opening(self) -> Json | None:
        return {"text": self._echo, "logprobs": None} if self._echo else None

    def chunk(self, piece: Piece) -> Json:
        logprobs = self._logprobs([piece.logprob]) if piece.logprob else None
        return {"text": piece.text, "logprobs": logprobs}

    def whole(self, done: Completion) -> Json:
        logprobs = None if done.logprobs is None else self._logprobs(done.logprobs)
        return {"text": self._echo + done.text, "logprobs": logprobs}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for one in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decoder.push(one.token))
        tops = (one.top | {one.token: one.logprob} for one in logprobs)
        return {
            "tokens": [self._text(one.token) for one in logprobs],
            "token_logprobs": [max(one.logprob, _IMPOSSIBLE) for one in logprobs],
            "top_logprobs": [
                {self._text(token): max(value, _IMPOSSIBLE) for token, value in top.items()}
                for top in tops
            ],
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return _spelled(self._tokenizer.token_bytes(token))


def _spelled(raw: bytes) -> str:
    """A part of a character is written as escapes, so that tokens stay distinct."""
    return raw.decode(errors="backslashreplace")


def _call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
