"""Reads the texts that `trueno embed` is given: as plain lines, JSON Lines, or one JSON array."""

import codecs
import io
import json
from typing import NamedTuple

from trueno.core.errors import InvalidValueError

_JSON_NAMES = (".json", ".jsonl", ".ndjson")


class Text(NamedTuple):
    #: Where it came from, for an error.
    place: str
    #: "text", and whatever else a JSON object held.
    fields: dict[str, object]

    @property
    def text(self) -> str:
        return str(self.fields["text"])


def read_texts(source: str, content: bytes) -> list[Text]:
    """The texts in `content`, which came from the file named `source` or from standard input."""
    whole = _decoded(source, content)
    lines = {n: line.strip() for n, line in enumerate(whole.split("\n"), 1) if line.strip()}
    items, is_named_json = _parsed(whole), source.lower().endswith(_JSON_NAMES)
    if isinstance(items, list) and (is_named_json or _are_texts(items)):
        values, unit = dict(enumerate(items, 1)), "item"
    else:
        values, unit = {number: _parsed(line) for number, line in lines.items()}, "line"
        if not (is_named_json or _are_json_lines(source, list(values.values()))):
            values = dict(lines)
    if not values:
        raise InvalidValueError(f"{source} holds no texts")
    return [_text(f"{source}, {unit} {n}", n, value) for n, value in values.items()]


def _decoded(source: str, content: bytes) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-16" if is_wide else "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InvalidValueError(f"{source} is not valid UTF-8; save it as UTF-8") from None


def _parsed(text: str) -> object:
    """None if `text` is not JSON."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _are_texts(values: list[object]) -> bool:
    return all(isinstance(value, str | dict) for value in values)


def _are_json_lines(source: str, values: list[object]) -> bool:
    """Whether lines that parse as `values` were meant as JSON, and are no prose that looks so."""
    if values and isinstance(values[0], dict):
        return True
    # A file of quotations has a JSON string on every line too, and must keep its quotes.
    return _are_texts(values) and not source.lower().endswith(".txt")


def _text(place: str, number: int, value: object) -> Text:
    fields = value if isinstance(value, dict) else {"text": value}
    if not isinstance(fields.get("text"), str):
        raise InvalidValueError(f'{place} is not a JSON string, or an object with a "text"')
    return Text(place, {"line": number, **fields})
