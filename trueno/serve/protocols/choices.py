"""One choice of a response in OpenAI's form, whole or chunk by chunk."""

from collections.abc import Sequence

from trueno.llm.text.results import Piece, TokenLogprob, ToolCallDelta
from trueno.llm.text.tokenizer import Tokenizer
from trueno.serve.fields import Json
from trueno.serve.protocols.options import function_call

#: OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


class ChatChoice:
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        self._tokenizer = tokenizer
        self._call_ids: list[str] = []

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, piece: Piece) -> Json:
        calls = [*map(self._call_chunk, piece.tool_call_deltas)]
        delta = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        return {
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": self._logprobs([piece.logprob]) if piece.logprob else None,
        }

    def whole(self, pieces: Sequence[Piece], has_logprobs: bool) -> Json:
        text = "".join(piece.text for piece in pieces)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = reasoning
        if calls := _calls(pieces):
            message |= {"content": text or None, "tool_calls": calls}
        logprobs = self._logprobs(_logprobs_of(pieces)) if has_logprobs else None
        return {"message": message, "logprobs": logprobs}

    def _call_chunk(self, delta: ToolCallDelta) -> Json:
        """Clients add up all that the chunks of a call hold, so only the first names it."""
        if delta.id in self._call_ids:
            chunk: Json = {"function": {"arguments": delta.arguments}}
        else:
            self._call_ids.append(delta.id)
            chunk = function_call(delta.id, delta.name, delta.arguments)
        return {"index": len(self._call_ids) - 1, **chunk}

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

    def whole(self, pieces: Sequence[Piece], has_logprobs: bool) -> Json:
        logprobs = self._logprobs(_logprobs_of(pieces)) if has_logprobs else None
        return {"text": self._echo + "".join(piece.text for piece in pieces), "logprobs": logprobs}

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


def _logprobs_of(pieces: Sequence[Piece]) -> list[TokenLogprob]:
    return [piece.logprob for piece in pieces if piece.logprob]


def _calls(pieces: Sequence[Piece]) -> list[Json]:
    """As in a stream, a call that was cut short has the beginning of its arguments."""
    arguments: dict[tuple[str, str], list[str]] = {}
    for piece in pieces:
        for delta in piece.tool_call_deltas:
            arguments.setdefault((delta.id, delta.name), []).append(delta.arguments)
    return [function_call(*call, "".join(parts)) for call, parts in arguments.items()]
