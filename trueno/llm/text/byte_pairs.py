"""Byte-level BPE (GPT-2, Llama 3, Qwen, Tekken, o200k), run by the `tokenizers` package."""

from collections.abc import Mapping
from typing import NamedTuple

from trueno.core.errors import UnsupportedError
from trueno.llm.text.pipeline import TextPipeline
from trueno.llm.text.vocabulary import Vocabulary, damaged


class Split(NamedTuple):
    """How text is cut into the words that merges stay within."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is a token skips the merges."""
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LINES = r"[^\n]+|[\n]+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    """GPT-4's split, and its descendants'."""
    word = letter if letter == r"\p{L}" else f"[{letter}]"
    return rf"{_CONTRACTION}|{_LEAD}{word}+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    """GPT-4o's split, which also cuts before a capital."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)

SPLITS = {
    name: split
    for names, split in (
        ("gpt-2 phi-2 mpt olmo granite-docling modern-bert", Split((_GPT2_WORDS,))),
        ("smollm starcoder refact command-r", Split((_DIGIT, _GPT2_WORDS))),
        ("qwen2 deepseek-r1-qwen stablelm2 megrez", Split((_words(_DIGIT),))),
        ("qwen35", Split((_words(_DIGIT, letter=r"\p{L}\p{M}"),))),
        ("llama-bpe llama3 llama-v3 falcon3 lfm2", Split((_words(_DIGITS),), True, True)),
        ("dbrx smaug-bpe chatglm-bpe", Split((_words(_DIGITS),))),
        ("glm4", Split((_words(_DIGITS),), True)),
        ("gpt-4o llama4", Split((_cased_words(_DIGITS, _CONTRACTION + "?"),))),
        ("tekken pixtral", Split((_cased_words(_DIGIT),), True, True)),
        ("laguna", Split((_LINES, _words(_DIGIT)))),
        ("deepseek-v3", Split(_DEEPSEEK)),
    )
    for name in names.split()
}
"""By the value of `tokenizer.ggml.pre`. Conversion writes the first name that fits."""

# Tokens are spelled with one visible character per byte: the byte's own where Latin-1 has one,
# and the code points from 256 up for the rest.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _HIDDEN_BYTES}
_BYTE_OF_CHARACTER |= {chr(256 + i): bytes([byte]) for i, byte in enumerate(_HIDDEN_BYTES)}


class BytePairs:
    """The codec of `tokenizer.ggml.model = "gpt2"`."""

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
        self._pipeline = _pipeline(vocabulary, split)

    def adds_space(self, first: bool) -> bool:
        return False

    def encode(self, text: str, first: bool) -> list[int]:
        return self._pipeline.encode(text)

    def token_bytes(self, token_id: int) -> bytes:
        return b"".join(_BYTE_OF_CHARACTER.get(c) or c.encode() for c in self._tokens[token_id])


def _pipeline(vocabulary: Vocabulary, split: Split) -> TextPipeline:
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
    model = {
        "type": "BPE",
        "vocab": vocabulary.plain,
        "merges": _checked_merges(vocabulary),
        "ignore_merges": vocabulary.value("trueno.whole_words", bool, split.whole_words),
    }
    composes = vocabulary.value("normalizer.nfc", bool, False)
    return TextPipeline({"type": "NFC"} if composes else None, [*cuts, to_bytes], model)


def _checked_merges(vocabulary: Vocabulary) -> list[str]:
    """The merges of plain tokens. `tokenizers` can panic on one that names no token."""
    merges = []
    plain, markers = vocabulary.plain, vocabulary.markers
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        if left in plain and right in plain and left + right in plain:
            merges.append(merge)
        elif not all(
            token and (token in plain or token in markers) for token in (left, right, left + right)
        ):
            raise damaged("merges", f"has {merge[:80]!r}, which does not join two tokens into one")
    return merges
