"""Writes a grammar in llguidance's Lark, for one vocabulary."""

import json

from trueno.core.errors import InvalidValueError
from trueno.llm.text.schemas import MAX_CHARACTERS, Source
from trueno.llm.text.spelling import around_controls
from trueno.llm.text.tokenizer import Tokenizer

#: Each tagged argument that has a reference takes along a copy of its tool's schema.
_MOST_PART_CHARACTERS = 20 * MAX_CHARACTERS


class Lark:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.rules = {"TEXT": r"/(?s:.*)/"}
        #: The schemas and grammars that it includes, and their names by their JSON.
        self.parts: list[Source] = []
        self._part_names: dict[str, str] = {}
        self._part_characters = 0
        self._names: dict[tuple[str, str], str] = {}
        self._symbols: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        lark = "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **self.rules}.items())
        named = [part | {"name": f"part{index}"} for index, part in enumerate(self.parts)]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *named]})

    def rule(self, body: str, stem: str = "rule", attributes: str = "") -> str:
        """A name for `body`. One in capitals is a terminal."""
        if (stem, body) not in self._names:
            self._names[stem, body] = name = f"{stem}{len(self.rules)}"
            self.rules[name + attributes] = body
        return self._names[stem, body]

    def part(self, source: Source) -> str:
        text = json.dumps(source)
        if text not in self._part_names:
            self._part_characters += len(text)
            if self._part_characters > _MOST_PART_CHARACTERS:
                raise InvalidValueError(
                    "the schemas are too complex: they have too many references"
                )
            self._part_names[text] = f"@part{len(self.parts)}"
            self.parts.append(source)
        return self._part_names[text]

    def literal(self, text: str) -> str:
        return " ".join(self._symbols_of(text))

    def text_until(self, marker: str) -> str:
        """Any text that does not hold `marker`, and then that. Text holds no control token."""
        symbols = self._symbols_of(marker)
        controls = [at for at, symbol in enumerate(symbols) if symbol.startswith("<")]
        if not controls:
            return self.rule(f"TEXT {symbols[0]}", "until", "[lazy]")
        before, rest = " ".join(symbols[: controls[0]]), " ".join(symbols[controls[0] :])
        # A reader could not tell the marker from the same letters in plain text.
        text = self.rule(f"(TEXT {before}) & ~(TEXT {_quoted(marker)} TEXT)", "UNTIL")
        return f"{text} {rest}" if before else f"{text}? {rest}"

    def _symbols_of(self, text: str) -> list[str]:
        """Control tokens by their ids, and the strings between them."""
        if text not in self._symbols:
            self._symbols[text] = [
                f"<[{piece}]>" if isinstance(piece, int) else _quoted(piece)
                for piece in around_controls(self._tokenizer, text)
            ]
        return self._symbols[text]

    def characters(self, text: str) -> str:
        """`text` in plain letters, even where it spells a control token."""
        return _quoted(text) if text else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
