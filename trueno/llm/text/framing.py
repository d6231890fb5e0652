"""An encoder's inputs: one text or two, between the tokens that the model expects around them."""

import reprlib
import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text.tokenizer import Tokenizer


class Framed(NamedTuple):
    ids: list[int]
    #: How many of them have the token type 0. The others have 1.
    first_segment: int


class Framing:
    """BERT's `[CLS] a [SEP] b [SEP]`, or XLM-RoBERTa's `<s> a </s></s> b </s>`."""

    def __init__(self, tokenizer: Tokenizer, limit: int, lowercase: bool) -> None:
        """Only with `truncate` does what it makes keep to `limit` tokens."""
        self._tokenizer, self.limit, self._lowercase = tokenizer, limit, lowercase
        self._is_bert = tokenizer.separator_id is not None
        start, end = tokenizer.bos_id, tokenizer.separator_id if self._is_bert else tokenizer.eos_id
        if start is None or end is None:
            raise InvalidValueError("the vocabulary has no tokens to start and end a text with")
        self._start, self._end = [start], [end]
        self._between = self._end * (1 if self._is_bert else 2)
        if limit < (least := len(self._between) + 4):
            raise InvalidValueError(f"context must be at least {least}, not {limit}")

    def texts(self, texts: object, truncate: bool) -> list[Framed]:
        """Token ids count as framed already."""
        framed = []
        items = _listed([texts] if isinstance(texts, str) else texts, "texts")
        for place, text in enumerate(items):
            if isinstance(text, str):
                ids = self._start + self._encode(text) + self._end
            elif not isinstance(text, Iterable) or isinstance(text, bytes):
                raise InvalidTypeError(f"text {place} must be a string, not {reprlib.repr(text)}")
            elif not (ids := self._tokenizer.check_ids(text)):
                raise InvalidValueError(f"text {place} is an empty list of token ids")
            ids = ids[:-1][: self.limit - 1] + ids[-1:] if truncate else ids
            framed.append(Framed(ids, len(ids)))
        return framed

    def pairs(self, query: object, documents: object, truncate: bool) -> list[Framed]:
        """As in transformers, the longer of the two is cut first."""
        if not isinstance(query, str):
            raise InvalidTypeError(f"the query must be a string, not {reprlib.repr(query)}")
        first, framed = self._encode(query), []
        room = self.limit - len(self._between) - 2 if truncate else sys.maxsize
        for place, document in enumerate(_listed(documents, "documents")):
            if not isinstance(document, str):
                raise InvalidTypeError(
                    f"document {place} must be a string, not {reprlib.repr(document)}"
                )
            second = self._encode(document)
            half = (room + (len(first) > len(second))) // 2
            head = first[: max(half, room - len(second))]
            opening = self._start + head + self._between
            ids = opening + second[: room - len(head)] + self._end
            framed.append(Framed(ids, len(opening) if self._is_bert else len(ids)))
        return framed

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self._lowercase else text)


def _listed(items: object, name: str) -> Iterable[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise InvalidTypeError(f"{name} must come as a list, not {reprlib.repr(items)}")
    return items
