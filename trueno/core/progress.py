"""Progress on stderr: a bar for a person who is watching, and a few plain lines for a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trueno.core.optional import require

_LINES = 4


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook, which can redraw a line."""
    stream = sys.stderr
    return stream is not None and (stream.isatty() or "ipykernel" in type(stream).__module__)


@contextmanager
def progress(title: str, total: int, unit: str, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each further amount of the `total` that is done."""
    if not shown:
        yield lambda amount: None
    elif is_watched():
        tqdm = require("tqdm", "a progress bar").tqdm
        with tqdm(desc=title, total=total, unit=f" {unit}", unit_scale=total > 9999) as bar:
            yield bar.update
    else:
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            before, done = done, min(done + amount, total)
            if total and done * _LINES // total > before * _LINES // total:
                print(f"{title}: {done * 100 // total}%", file=sys.stderr, flush=True)

        print(f"{title}: {total:,} {unit}", file=sys.stderr, flush=True)
        yield advance
