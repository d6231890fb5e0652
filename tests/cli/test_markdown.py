import io

import pytest
from rich.console import Console

from trueno.cli import markdown
from trueno.cli.markdown import MarkdownPrinter

REPLY = """# Rivers

The **longest** rivers of the world are hard to measure, since nobody agrees where they begin.

1. The Nile

2. The Amazon

```python
def length(river):

    return river.km
```

A `List<int>` and <b>tags</b> stay.\x1b]0;title\x07
"""


def printed(pieces):
    console = Console(file=io.StringIO(), width=40)
    with MarkdownPrinter(console) as printer:
        for piece in pieces:
            printer.write(piece)
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def test_markdown_is_formatted_and_wrapped_at_words_and_all_else_stays_text():
    lines = printed([REPLY])
    assert "The longest rivers of the world are hard" in lines and max(map(len, lines)) <= 40
    assert "def length(river):\n\n    return river.km\n" in (text := "\n".join(lines))
    assert "A List<int> and <b>tags</b>" in text and "\x1b" not in text


@pytest.mark.parametrize("size", [1, 3, 20])
def test_pieces_of_any_size_print_the_same(size, monkeypatch):
    monkeypatch.setattr(markdown, "_SECONDS_BETWEEN_DRAWINGS", 0)
    assert printed(REPLY[i : i + size] for i in range(0, len(REPLY), size)) == printed([REPLY])
