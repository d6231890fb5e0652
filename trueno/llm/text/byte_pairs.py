"""Byte-level BPE (GPT-2, Llama 3, Qwen, SmolLM), run by the `tokenizers` package."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.core.optional import require
from trueno.llm.text.vocabulary import Vocabulary, damaged


class Split(NamedTuple):
    """How text is cut into the words that merges stay within."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is a token skips the merges."""
    adds_bos: bool = False


def _words(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

SPLITS = {
    name: split
    for names, split in (
        ("gpt-2 phi-2 mpt olmo", Split((_GPT2_WORDS,))),
        ("smollm starcoder refact command-r", Split((r"\p{N}", _GPT2_WORDS))),
        ("qwen2 deepseek-r1-qwen stablelm2 megrez", Split((_words(r"\p{N}"),))),
        ("llama-bpe llama3 llama-v3 falcon3", Split((_words(r"\p{N}{1,3}"),), True, True)),
        ("smaug-bpe dbrx", Split((_words(r"\p{N}{1,3}"),))),
    )
    for name in names.split()
}
"""By the value of `tokenizer.ggml.pre`."""

# Tokens are spelled with one visible character per byte: the byte's own where Latin-1 has one,
# and the code points from 256 up for the rest.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _HIDDEN_BYTES}
_BYTE_OF_CHARACTER |= {chr(256 + i): bytes([byte]) for i, byte in enumerate(_HIDDEN_BYTES)}


class BytePairs:
    """The codec of `tokenizer.ggml.model = "gpt2"`."""

    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        split_name = vocabulary.value("pre", str, "default")
        if split_name not in SPLITS:
            raise UnsupportedError(
                f"the pre-tokenizer {split_name!r} is not supported; "
                f"the supported ones are {', '.join(SPLITS)}"
            )
        split = SPLITS[split_name]
        self.name = f"{split_name} BPE"
        self.adds_bos = split.adds_bos
        self.default_ids: Mapping[str, int] = {}
        self._tokens = vocabulary.tokens
        self._encoder = _build_encoder(vocabulary, split)

    def encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text).ids)

    def token_bytes(self, token_id: int) -> bytes:
        return b"".join(_BYTE_OF_CHARACTER.get(c) or c.encode() for c in self._tokens[token_id])


def _build_encoder(vocabulary: Vocabulary, split: Split) -> Any:
    """Go through tokenizer.json, the one way to build that versions 0.23 and 1.x share."""
    tokenizers = require("tokenizers", "this model's vocabulary")
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
        "model": {
            "type": "BPE",
            "vocab": vocabulary.plain,
            "merges": _checked_merges(vocabulary),
            "ignore_merges": split.whole_words,
        },
    }
    try:
        encoder = tokenizers.Tokenizer.from_str(json.dumps(description))
        return encoder.compile() if hasattr(encoder, "compile") else encoder
    except Exception as error:  # Version 0.23 raises nothing more specific.
        raise InvalidValueError(f"the vocabulary is damaged: {error}") from error


def _checked_merges(vocabulary: Vocabulary) -> list[str]:
    """The merges of plain tokens. `tokenizers` can panic on one that names no token."""
    merges = []
    plain, control = vocabulary.plain, vocabulary.control
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        if left in plain and right in plain and left + right in plain:
            merges.append(merge)
        elif not all(
            token and (token in plain or token in control) for token in (left, right, left + right)
        ):
            raise damaged("merges", f"has {merge[:80]!r}, which does not join two tokens into one")
    return merges
