"""Puts words into a model's mouth, to test what is made of them."""

from trueno.llm.text.reader import Reader

_PUSH = Reader.push


def dictate(monkeypatch, tokens):
    """Whatever the model draws, its reader is given these tokens."""
    script = iter(tokens)

    def push(reader, pick, is_last):
        return _PUSH(reader, pick._replace(token=next(script)), is_last)

    monkeypatch.setattr(Reader, "push", push)
