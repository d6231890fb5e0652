"""Shows Markdown on a terminal while it arrives, wrapped at words."""

import re
import time
from collections.abc import Iterator
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions
from rich.live import Live
from rich.markdown import CodeBlock, Markdown
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax

# rich's own parser would drop what looks like HTML, such as `<think>` or `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
#: With these, a model's text could move the cursor or set the window's title.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
#: Drawing takes processor time from a model that runs on the CPU.
_SECONDS_BETWEEN_DRAWINGS = 0.08


class MarkdownPrinter:
    """A finished block is printed once. Only the last one, which may still change, is redrawn."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._unfinished = ""
        self._has_printed = False
        self._next_drawing = 0.0

    def write(self, text: str) -> None:
        self._unfinished += _CONTROL_CHARACTERS.sub("", text)
        if not self._unfinished or time.monotonic() < self._next_drawing:
            return
        finished, self._unfinished = _split_off_last_block(self._unfinished)
        # What scrolls off the screen cannot be erased, so a long block shows only its end.
        visible = self._lines(self._unfinished)[-max(self._console.height - 3, 1) :]
        self._live.update(SegmentLines(visible, new_lines=True))
        self._live.start()
        self._print(finished)
        self._live.refresh()
        self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()
        self._print(self._unfinished)

    def _print(self, text: str) -> None:
        if text.strip():
            self._console.print(SegmentLines(self._lines(text), new_lines=True))
            self._has_printed = True

    def _lines(self, text: str) -> list[list[Segment]]:
        markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        lines = self._console.render_lines(markdown, pad=False)
        while lines and not "".join(segment.text for segment in lines[0]).strip():
            del lines[0]
        return [[], *lines] if self._has_printed else lines


class _CodeBlock(CodeBlock):
    """Without rich's margin, which would be copied with the code."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Syntax]:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Markdown(Markdown):
    elements = Markdown.elements | {"fence": _CodeBlock, "code_block": _CodeBlock}


def _split_off_last_block(text: str) -> tuple[str, str]:
    """Only whole lines count: "2" looks like a new paragraph until its dot continues a list."""
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    start = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:start]), "\n".join(lines[start:])
