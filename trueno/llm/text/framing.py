"""An encoder's inputs: one text or two, between the tokens that the model expects around them."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text.lengths import TooLongError, enough_of
from trueno.llm.text.tokenizer import Tokenizer

_ADVICE = "split it up, or pass truncate=True"


class Framed(NamedTuple):
    ids: list[int]
    #: How many of them have the token type 0. The others have 1.
    first_segment: int


class Framing:
    """BERT's `[CLS] a [SEP] b [SEP]`, XLM-RoBERTa's `<s> a </s></s> b </s>`, and the like."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        lowercase: bool,
        ends: tuple[bool, bool] = (True, True),
    ) -> None:
        """What has more than `limit` tokens is refused, or with `truncate` loses its end.

        `ends` says whether a text gets a token before it, and one after it.
        """
        self._tokenizer, self.limit, self._lowercase = tokenizer, limit, lowercase
        self._is_bert = tokenizer.separator_id is not None
        start, end = tokenizer.bos_id, tokenizer.separator_id if self._is_bert else tokenizer.eos_id
        if (ends[0] and start is None) or (ends[1] and end is None):
            raise InvalidValueError("the vocabulary has no tokens to start and end a text with")
        self._start = [start] if ends[0] and start is not None else []
        self._end = [end] if ends[1] and end is not None else []
        is_roberta = not self._is_bert and end == tokenizer.token_id("</s>")
        self._between = self._end * (2 if is_roberta else 1)
        if limit < (least := len(self._between) + 4):
            raise InvalidValueError(f"context must be at least {least}, not {limit}")

    def texts(self, texts: object, truncate: bool, prompt: str = "") -> list[Framed]:
        """Each text comes after the `prompt`. Token ids count as framed already."""
        framed = []
        for place, text in _texts(texts):
            if isinstance(text, str):
                own = self._encode(prompt + text, f"text {place}", truncate)
                if not (ids := self._start + own + self._end):
                    raise InvalidValueError(f"text {place} is empty")
            elif not (ids := self._tokenizer.check_ids(text)):
                raise InvalidValueError(f"text {place} is an empty list of token ids")
            if truncate:
                ids = ids[:-1][: self.limit - 1] + ids[-1:] if self._end else ids[: self.limit]
            framed.append(Framed(self._fitting(ids, f"text {place}"), len(ids)))
        return framed

    def pairs(self, query: object, documents: object, truncate: bool) -> list[Framed]:
        """As in transformers, the longer of the two is cut first."""
        first, framed = self._encode(_checked_query(query), "the query", truncate), []
        room = self.limit - len(self._between) - 2
        for place, document in _documents(documents):
            what = f"the query with document {place}"
            head, tail = first, self._encode(document, what, truncate)
            if truncate:
                half = (room + (len(head) > len(tail))) // 2
                head = head[: max(half, room - len(tail))]
                tail = tail[: room - len(head)]
            opening = self._start + head + self._between
            ids = self._fitting(opening + tail + self._end, what)
            framed.append(Framed(ids, len(opening) if self._is_bert else len(ids)))
        return framed

    def count(self, texts: object, query: object, prompt: str = "") -> int:
        """The tokens of each text, or of each with `query`, however many they are."""
        around = len(self._start + self._end)
        if query is not None:
            around += len(self._between + self._encode_whole(_checked_query(query)))
        return sum(
            around + len(self._encode_whole(prompt + text))
            if isinstance(text, str)
            else len(self._tokenizer.check_ids(text))
            for _, text in (_texts(texts) if query is None else _documents(texts))
        )

    def _encode(self, text: str, what: str, truncate: bool) -> list[int]:
        beginning = enough_of(text, self.limit, self._encode_whole)
        if len(beginning) < len(text) and not truncate:
            raise TooLongError(what, f"over {self.limit:,} tokens", self.limit, _ADVICE)
        return self._encode_whole(beginning)

    def _encode_whole(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self._lowercase else text)

    def _fitting(self, ids: list[int], what: str) -> list[int]:
        if len(ids) > self.limit:
            raise TooLongError(what, f"{len(ids):,} tokens", self.limit, _ADVICE)
        return ids


class TemplateFraming(Framing):
    """A decoder that reranks reads each pair within a prompt, and then answers."""

    def __init__(self, tokenizer: Tokenizer, limit: int, template: str) -> None:
        super().__init__(tokenizer, limit, lowercase=False, ends=(False, False))
        before, has_query, rest = template.partition("{query}")
        self._before_document, has_document, closing = rest.partition("{document}")
        if not (has_query and has_document):
            raise InvalidValueError("the reranker's template lacks {query} or {document}")
        # Tokens may span the joins in the pair's own lines, and control tokens stay text there.
        opening, newline, self._before_query = before.rpartition("\n")
        self._start = tokenizer.encode(opening + newline, special=True)
        self._end = tokenizer.encode(closing, special=True)
        if limit <= (least := len(self._start + self._end)):
            raise InvalidValueError(f"context must be above {least}, not {limit}")

    def pairs(self, query: object, documents: object, truncate: bool) -> list[Framed]:
        framed, room = [], self.limit - len(self._start + self._end)
        for place, document in _documents(documents):
            what = f"the query with document {place}"
            own = self._encode(self._lead(query) + document, what, truncate)
            ids = self._start + (own[:room] if truncate else own) + self._end
            framed.append(Framed(self._fitting(ids, what), len(ids)))
        return framed

    def count(self, texts: object, query: object, prompt: str = "") -> int:
        return super().count(texts, None, "" if query is None else self._lead(query))

    def _lead(self, query: object) -> str:
        return self._before_query + _checked_query(query) + self._before_document


def _texts(texts: object) -> Iterator[tuple[int, Any]]:
    for place, text in enumerate(_listed([texts] if isinstance(texts, str) else texts, "texts")):
        if not isinstance(text, Iterable) or isinstance(text, bytes):
            raise InvalidTypeError(f"text {place} must be a string, not {reprlib.repr(text)}")
        yield place, text


def _documents(documents: object) -> Iterator[tuple[int, str]]:
    for place, text in enumerate(_listed(documents, "documents")):
        if not isinstance(text, str):
            raise InvalidTypeError(f"document {place} must be a string, not {reprlib.repr(text)}")
        yield place, text


def _checked_query(query: object) -> str:
    if not isinstance(query, str):
        raise InvalidTypeError(f"the query must be a string, not {reprlib.repr(query)}")
    return query


def _listed(items: object, name: str) -> Iterable[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise InvalidTypeError(f"{name} must come as a list, not {reprlib.repr(items)}")
    return items
