"""Progress suits where stderr goes."""

import sys

import pytest

from trueno.core.errors import MissingPackageError
from trueno.core.progress import progress


def work(shown):
    with progress("Working", 1000, "steps", shown) as advance:
        for _ in range(1000):
            advance(1)


def test_a_log_gets_a_few_plain_lines(capsys):
    work(shown=True)
    lines = [f"Working: {done}\n" for done in ("1,000 steps", "25%", "50%", "75%", "100%")]
    assert capsys.readouterr() == ("", "".join(lines))


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(shown=True)
    assert "\rWorking: 100%|" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(MissingPackageError, match=r"tqdm package.*llm extra"):
        work(shown=True)


def test_nothing_is_shown_unless_asked(capsys):
    work(shown=False)
    assert capsys.readouterr() == ("", "")
