"""What a generation gives its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

#: "stop" for an end token, a stop string or a finished grammar; "tool_calls" for the same after
#: a call; "length" for `max_tokens`, the context's end, or a call that was cut short.
FinishReason = Literal["stop", "tool_calls", "length"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolCallDelta:
    """A part of a call that is being written. A call's first delta comes once its name is known."""

    id: str
    name: str
    #: The deltas of one call add up to its arguments, as JSON.
    arguments: str


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own logprob of a token: before penalties, constraints and the temperature."""

    token: int
    logprob: float
    #: The likeliest tokens at this place, the best first.
    top: dict[int, float]


@dataclass(frozen=True)
class Piece:
    """What one token adds to a stream. `text` is empty while a character is incomplete."""

    text: str
    #: None for the end token.
    token: int | None
    #: Set on the last piece only.
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    #: The calls that this token completes.
    tool_calls: tuple[ToolCall, ...] = ()
    logprob: TokenLogprob | None = None
    #: What this token adds to calls, before they are complete.
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()
    #: On the last piece, the stop string that ended the reply.
    stop_string: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Completion:
    text: str
    #: The generated ids, without the end token.
    tokens: list[int]
    finish_reason: FinishReason
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    #: One for each of `tokens`, if they were asked for.
    logprobs: list[TokenLogprob] | None = None
    prompt_tokens: int = field(default=0, compare=False)

    @classmethod
    def of(cls, pieces: Sequence[Piece], prompt_tokens: int, with_logprobs: bool) -> Self:
        return cls(
            "".join(piece.text for piece in pieces),
            [piece.token for piece in pieces if piece.token is not None],
            (pieces[-1].finish_reason if pieces else None) or "length",
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.tool_calls],
            [piece.logprob for piece in pieces if piece.logprob] if with_logprobs else None,
            prompt_tokens,
        )
