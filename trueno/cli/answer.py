"""Prints an answer as it arrives, and then how fast it came."""

import json
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

from trueno.cli.console import note
from trueno.core.optional import require
from trueno.llm.text.grammars import KINDS
from trueno.llm.text.results import FinishReason, Piece, TokenLogprob, ToolCall
from trueno.llm.text.tokenizer import Tokenizer


class Answer:
    """It keeps what has arrived, also when `show` is interrupted."""

    def __init__(
        self, tokenizer: Tokenizer, settings: Mapping[str, Any], as_markdown: bool = False
    ) -> None:
        """`as_markdown` formats free text on a terminal. A pipe always gets the text as it is."""
        is_constrained = any(settings.get(kind) for kind in KINDS)
        self._as_markdown = as_markdown and sys.stdout.isatty() and not is_constrained
        self._tokenizer, self._shows_reasoning = tokenizer, settings.get("split_reasoning")
        self.text = ""
        self.finish_reason: FinishReason = "length"
        self._asked = time.perf_counter()
        self._arrivals: list[float] = []

    def show(self, pieces: Generator[Piece, None, None]) -> None:
        """The answer and its calls go to stdout; reasoning and logprobs to stderr."""
        calls: list[ToolCall] = []
        logprobs: list[TokenLogprob] = []
        is_reasoning = False
        with closing(pieces), self._printer() as write:
            for piece in pieces:
                self._arrivals.append(time.perf_counter())
                self.text += piece.text
                self.finish_reason = piece.finish_reason or self.finish_reason
                calls += piece.tool_calls
                logprobs += [piece.logprob] if piece.logprob else []
                if piece.reasoning and self._shows_reasoning:
                    note(piece.reasoning, end="")
                    is_reasoning = True
                if is_reasoning and (piece.text or piece.finish_reason):
                    note("\n")
                    is_reasoning = False
                write(piece.text)
        if self.text and not self.text.endswith("\n") and not self._as_markdown:
            # Ends the line on a terminal, and adds nothing to a redirected answer that ends here.
            print(file=sys.stdout if calls else sys.stderr, flush=True)
        for call in calls:
            print(json.dumps(asdict(call), ensure_ascii=False), flush=True)
        for one in logprobs:
            top = ", ".join(self._odds(*pair) for pair in one.top.items())
            note(self._odds(one.token, one.logprob) + (top and f"  ({top})"))

    @contextmanager
    def _printer(self) -> Iterator[Callable[[str], None]]:
        if not self._as_markdown:
            yield lambda text: print(text, end="", flush=True)
            return
        console = require("rich.console", "formatting an answer").Console()
        from trueno.cli.markdown import MarkdownPrinter

        with MarkdownPrinter(console) as printer:
            yield printer.write

    def _odds(self, token: int, logprob: float) -> str:
        return f"{self._tokenizer.token_bytes(token).decode(errors='replace')!r} {logprob:.3f}"

    def speed(self) -> str:
        if not self._arrivals:
            return "no tokens"
        # The first token waits for the prompt, and the second for the decode step to compile.
        steady = self._arrivals[1:] if len(self._arrivals) > 2 else [self._asked, *self._arrivals]
        rate = (len(steady) - 1) / max(steady[-1] - steady[0], 1e-9)
        wait = self._arrivals[0] - self._asked
        return f"{len(self._arrivals)} tokens, the first after {wait:.2f} s, {rate:.1f} tokens/s"
