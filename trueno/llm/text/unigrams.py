"""SentencePiece's Unigram (XLM-RoBERTa), which takes the pieces with the best total score."""

import base64
import math
from collections.abc import Mapping

from gguf import TokenType

from trueno.llm.text.pipeline import Step, TextPipeline
from trueno.llm.text.vocabulary import SPACE, Vocabulary, damaged


class Unigrams:
    """The codec of `tokenizer.ggml.model = "t5"`."""

    name = "Unigram"
    adds_bos = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.default_ids: Mapping[str, int] = {"eos": 1, "unknown": 2}
        self._tokens = vocabulary.tokens
        self._adds_space = vocabulary.value("add_space_prefix", bool, False)
        joins_spaces = vocabulary.value("remove_extra_whitespaces", bool, False)
        spaces = {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": "always" if joins_spaces else "never",
            "split": True,
        }
        cuts: list[Step] = [{"type": "WhitespaceSplit"}, spaces] if joins_spaces else [spaces]
        model = {
            "type": "Unigram",
            "vocab": _scored_pieces(vocabulary),
            "unk_id": vocabulary.role_id("unknown", self.default_ids),
            "byte_fallback": False,
        }
        self._pipeline = TextPipeline(_normalizer(vocabulary), cuts, model)

    def adds_space(self, first: bool) -> bool:
        return self._adds_space

    def encode(self, text: str, first: bool) -> list[int]:
        return self._pipeline.encode(" " + text if self._adds_space else text)

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokens[token_id].replace(SPACE, " ").encode()


def _scored_pieces(vocabulary: Vocabulary) -> list[tuple[str, float]]:
    """In order of id. No word holds a space, so one keeps text from turning into a token."""
    scores = vocabulary.per_token("scores", float, default=0.0)
    if not all(map(math.isfinite, scores)):
        raise damaged("scores", "holds a score that is not finite")
    plain, types, unused = vocabulary.plain, vocabulary.types, TokenType.UNUSED
    return [
        (token, scores[i]) if token in plain and types[i] != unused else (f" {i}", 0.0)
        for i, token in enumerate(vocabulary.tokens)
    ]


def _normalizer(vocabulary: Vocabulary) -> Step | None:
    """SentencePiece's table of replacements, which is usually NFKC and a few more."""
    table = bytes(value & 0xFF for value in vocabulary.array("precompiled_charsmap", int, []))
    encoded = base64.b64encode(table).decode()
    return {"type": "Precompiled", "precompiled_charsmap": encoded} if table else None
