"""WordPiece (BERT), which takes the longest token that starts what is left of each word."""

from collections.abc import Mapping

from trueno.llm.text.pipeline import TextPipeline
from trueno.llm.text.vocabulary import SPACE, Vocabulary, damaged

INSIDE = "##"
"""BERT marks the tokens inside a word with this. GGUF marks those that start one, with `SPACE`."""
LONGEST_WORD = 100
"""A word of more characters is one unknown token."""


class WordPieces:
    """The codec of `tokenizer.ggml.model = "bert"`."""

    name = "WordPiece"
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        start = vocabulary.value("cls_token_id", int, 101)  # Older files name [CLS] only so.
        self.default_ids: Mapping[str, int] = {"unknown": 100, "bos": start, "seperator": 102}
        self._tokens = vocabulary.tokens
        if (unknown := vocabulary.role_id("unknown", self.default_ids)) is None:
            raise damaged("unknown_token_id", "is missing")
        lowercase = vocabulary.value("normalizer.lowercase", bool, True)
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": vocabulary.value("normalizer.strip_accents", bool, lowercase),
        }
        ids = {
            token[1:] if token[0] == SPACE else INSIDE + token: token_id
            for token, token_id in vocabulary.plain.items()
        }
        model = {
            "type": "WordPiece",
            "vocab": ids | {"[UNK]": unknown},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": INSIDE,
            "max_input_chars_per_word": LONGEST_WORD,
        }
        self._pipeline = TextPipeline(normalizer, [{"type": "BertPreTokenizer"}], model)

    def adds_space(self, first: bool) -> bool:
        return first

    def encode(self, text: str, first: bool) -> list[int]:
        return self._pipeline.encode(text)

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokens[token_id].replace(SPACE, " ").encode()
