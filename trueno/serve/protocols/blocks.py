"""A reply as a series of blocks, each opened, added to and closed, as in the newer protocols."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trueno.llm.text.results import Piece

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    #: The text so far, which for a call is the JSON of its arguments.
    parts: list[str] = field(default_factory=list)
    #: Those of a call that is complete.
    arguments: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Change(NamedTuple):
    step: Literal["open", "add", "close"]
    block: Block


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None
        #: The piece that ended the reply.
        self.last: Piece | None = None

    def push(self, piece: Piece) -> Iterator[Change]:
        """Each change is given as the block then stands. What is added is its last part."""
        if piece.reasoning:
            yield from self._add("reasoning", piece.reasoning)
        if piece.text:
            yield from self._add("text", piece.text)
        complete = {call.id: call.arguments for call in piece.tool_calls}
        for delta in piece.tool_call_deltas:
            yield from self._add("call", delta.arguments, delta.id, delta.name)
            if delta.id in complete:
                self.all[-1].arguments = complete[delta.id]
                yield from self._close()
        if piece.finish_reason:
            self.last = piece
            yield from self._close()

    def _add(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> Iterator[Change]:
        block = self._open
        if block is None or (block.kind, block.call_id) != (kind, call_id):
            yield from self._close()
            self._open = block = Block(len(self.all), kind, call_id, name)
            self.all.append(block)
            yield Change("open", block)
        if text:
            block.parts.append(text)
            yield Change("add", block)

    def _close(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield Change("close", block)
