"""Prints an answer as it arrives, and then how fast it came."""

import time
from collections.abc import Generator
from contextlib import closing

from trueno.cli.console import note
from trueno.llm.text.results import FinishReason, Piece


class Answer:
    """It keeps what has arrived, also when `show` is interrupted."""

    def __init__(self) -> None:
        self.text = ""
        self.finish_reason: FinishReason = "length"
        self._asked = time.perf_counter()
        self._arrivals: list[float] = []

    def show(self, pieces: Generator[Piece, None, None]) -> None:
        with closing(pieces):
            for piece in pieces:
                self._arrivals.append(time.perf_counter())
                self.text += piece.text
                self.finish_reason = piece.finish_reason or self.finish_reason
                print(piece.text, end="", flush=True)
        if self.text and not self.text.endswith("\n"):
            note("")  # Ends the line on a terminal, and adds nothing to a redirected answer.

    def speed(self) -> str:
        if not self._arrivals:
            return "no tokens"
        # The first token waits for the prompt, and the second for the decode step to compile.
        steady = self._arrivals[1:] if len(self._arrivals) > 2 else [self._asked, *self._arrivals]
        rate = (len(steady) - 1) / max(steady[-1] - steady[0], 1e-9)
        wait = self._arrivals[0] - self._asked
        return f"{len(self._arrivals)} tokens, the first after {wait:.2f} s, {rate:.1f} tokens/s"
