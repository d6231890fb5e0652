"""Finds the GGUF vocabulary that does what a tokenizer.json does, or says why there is none."""

import base64
import re
from typing import Any

from gguf.constants import TokenType

from trueno.core.errors import UnsupportedError
from trueno.llm.convert.sentencepiece_model import Piece
from trueno.llm.files.reading import quoted
from trueno.llm.text.byte_pairs import SPLITS
from trueno.llm.text.vocabulary import SPACE
from trueno.llm.text.word_pieces import INSIDE, LONGEST_WORD

Json = dict[str, Any]
Pieces = dict[int, Piece]

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


def translate_tokenizer(tokenizer: Json, settings: Json) -> tuple[Pieces, Json]:
    """The model's own pieces, and the keys after `tokenizer.ggml.` that say how to apply them."""
    model = tokenizer["model"]
    older = "Unigram" if "unk_id" in model else "BPE" if "merges" in model else "WordPiece"
    match kind := model.get("type", older):
        case "BPE" if any(s["type"] == "ByteLevel" for s in steps(tokenizer, "pre_tokenizer")):
            return _byte_level(tokenizer)
        case "BPE":
            return _sentencepiece(tokenizer)
        case "WordPiece":
            return _wordpiece(tokenizer, settings)
        case "Unigram":
            return _unigram(tokenizer)
    raise UnsupportedError(f"the tokenizer model {quoted(kind)} is not supported")


def steps(tokenizer: Json, stage: str) -> list[Json]:
    """One stage of the pipeline, with its sequences flattened."""
    if not (step := tokenizer.get(stage)):
        return []
    if step["type"] != "Sequence":
        return [step]
    (members,) = (value for key, value in step.items() if key != "type")
    return [inner for member in members for inner in steps({stage: member}, stage)]


def _refusal(stage: str, step: Json) -> UnsupportedError:
    others = {key: value for key, value in step.items() if key != "type"}
    detail = f" with {quoted(others)}" if others else ""
    return UnsupportedError(f"the {stage} {quoted(step['type'])}{detail} is not supported")


def _merges(model: Json) -> list[str]:
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnsupportedError(f"BPE with a {key} is not supported")
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]


def _byte_level(tokenizer: Json) -> tuple[Pieces, Json]:
    for step in (normalizers := steps(tokenizer, "normalizer")):
        if step["type"] != "NFC":
            raise _refusal("text normalizer", step)
    model = tokenizer["model"]
    whole_words = bool(model.get("ignore_merges"))
    keys = {
        "model": "gpt2",
        "pre": _split_name(tokenizer, whole_words),
        "merges": _merges(model),
        "normalizer.nfc": bool(normalizers),
        "trueno.whole_words": whole_words,
    }
    return {i: Piece(text, TokenType.NORMAL) for text, i in model["vocab"].items()}, keys


def _split_name(tokenizer: Json, whole_words: bool) -> str:
    """The name under which both trueno and llama.cpp cut text as this tokenizer does."""
    patterns: list[str] = []
    for step in steps(tokenizer, "pre_tokenizer"):
        match step | {"how": (step.get("behavior"), step.get("invert"))}:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            # Keeping only the matches is the same as isolating them, where everything matches.
            case {"pattern": {"Regex": regex}, "how": how} if how == ("Isolated", False) or (
                how == ("Removed", True) and regex.endswith(r"|\s+")
            ):
                patterns.append(regex.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += SPLITS["gpt-2"].patterns if step.get("use_regex", True) else ()
            case _:
                raise _refusal("pre-tokenizer", step)
    names = [name for name, split in SPLITS.items() if split.patterns == tuple(patterns)]
    if not names:
        raise UnsupportedError(
            f"the pre-tokenizer that splits by {quoted(patterns)} is not supported"
        )
    return min(names, key=lambda name: SPLITS[name].whole_words != whole_words)


def sentencepiece_keys(prefix: str) -> Json:
    return {
        "model": "llama",
        "pre": "default",
        "add_space_prefix": prefix != "never",
        "trueno.space_prefix": prefix,
    }


def _sentencepiece(tokenizer: Json) -> tuple[Pieces, Json]:
    model, prefix, within = tokenizer["model"], "never", "text"
    if not model.get("byte_fallback"):
        raise UnsupportedError("BPE with neither ByteLevel nor byte_fallback is not supported")
    if model.get("ignore_merges"):
        raise UnsupportedError("BPE with both byte_fallback and ignore_merges is not supported")
    for step in steps(tokenizer, "normalizer"):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefix = "each"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                pass
            case _:
                raise _refusal("text normalizer", step)
    for step in steps(tokenizer, "pre_tokenizer"):
        match step:
            case {"type": "Metaspace", "replacement": "\u2581"}:
                prefix = "each" if prefix == "each" else _prepend_scheme(step)
                within = "words" if step.get("split", True) else "text"
            case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's: no space is left by now.
                pass
            case _:
                raise _refusal("pre-tokenizer", step)

    # llama.cpp goes by scores, so the order of the merges is written that way too.
    merges = _merges(model)
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}

    def piece(text: str) -> Piece:
        if text == model.get("unk_token"):
            return Piece(text, TokenType.UNKNOWN)
        if _BYTE_PIECE.fullmatch(text):
            return Piece(text, TokenType.BYTE)
        return Piece(text, TokenType.NORMAL, -float(ranks.get(text, len(merges))))

    keys = {"trueno.merges": merges or None, "trueno.merge_within": within}
    return {i: piece(text) for text, i in model["vocab"].items()}, sentencepiece_keys(prefix) | keys


def _prepend_scheme(metaspace: Json) -> str:
    older = "always" if metaspace.get("add_prefix_space", True) else "never"
    return str(metaspace.get("prepend_scheme", older))


def _wordpiece(tokenizer: Json, settings: Json) -> tuple[Pieces, Json]:
    model = tokenizer["model"]
    if (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) != (
        INSIDE,
        LONGEST_WORD,
    ):
        raise UnsupportedError("WordPiece with another prefix or longest word is not supported")
    match steps(tokenizer, "normalizer"), steps(tokenizer, "pre_tokenizer"):
        case [{"type": "BertNormalizer", "clean_text": True} as step], [
            {"type": "BertPreTokenizer"}
        ]:
            defaults = {
                "do_lower_case": step["lowercase"],
                "strip_accents": step["strip_accents"],
                "tokenize_chinese_chars": step["handle_chinese_chars"],
            }
            return word_pieces(model["vocab"], defaults | settings)
    raise UnsupportedError("WordPiece is supported only with BERT's normalizer and pre-tokenizer")


def word_pieces(ids: dict[str, int], settings: Json) -> tuple[Pieces, Json]:
    """A WordPiece vocabulary. As in transformers, tokenizer_config.json has the last word."""
    if not settings.get("tokenize_chinese_chars", True):
        raise UnsupportedError("tokenize_chinese_chars=False is not supported")
    lowercase, strips = bool(settings.get("do_lower_case", True)), settings.get("strip_accents")
    keys = {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else bool(strips),
    }

    def piece(text: str) -> Piece:
        if text in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"):
            return Piece(text, TokenType.CONTROL)
        inside = text.startswith(INSIDE) and text != INSIDE
        return Piece(text.removeprefix(INSIDE) if inside else SPACE + text, TokenType.NORMAL)

    return {i: piece(text) for text, i in ids.items()}, keys


def _unigram(tokenizer: Json) -> tuple[Pieces, Json]:
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        raise UnsupportedError("Unigram with byte_fallback is not supported")
    keys = {"model": "t5", "pre": "default", "unknown_token_id": model["unk_id"]}
    # Three generations of transformers spell SentencePiece's removal of spaces in three ways.
    for step in steps(tokenizer, "normalizer") + steps(tokenizer, "pre_tokenizer"):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": table}:
                keys["precompiled_charsmap"] = base64.b64decode(table or "") or None
            case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "\u2581"} if _prepend_scheme(step) != "never":
                keys["add_space_prefix"] = True
            case _:
                raise _refusal("tokenizer step", step)
    pieces = {
        i: Piece(
            text, TokenType.UNKNOWN if i == model["unk_id"] else TokenType.NORMAL, float(score)
        )
        for i, (text, score) in enumerate(model["vocab"])
    }
    return pieces, keys
