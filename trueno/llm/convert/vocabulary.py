"""Translates a transformers tokenizer into GGUF's `tokenizer.*` keys."""

import re
from pathlib import Path
from typing import Any

from gguf.constants import TokenType

from trueno.core.errors import InvalidValueError, MissingFileError, UnsupportedError
from trueno.llm.convert.sentencepiece_model import Piece, parse_sentencepiece
from trueno.llm.files.checkpoint import read_bytes, read_json, well_formed
from trueno.llm.files.reading import quoted
from trueno.llm.text.byte_pairs import SPLITS
from trueno.llm.text.vocabulary import Vocabulary

Json = dict[str, Any]
Pieces = dict[int, Piece]

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_SPARE_END_ROLES = ("eot", "eom")


def translate_vocabulary(folder: Path, config: Json, size: int) -> Json:
    """The keys of a vocabulary padded to `size`, which is the embedding's count of rows."""
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    with well_formed("the tokenizer"):
        if any(step["type"] == "ByteLevel" for step in _steps(tokenizer.get("pre_tokenizer"))):
            pieces, keys = _byte_level(tokenizer)
        elif (folder / "tokenizer.model").exists():
            listed, adds_space = parse_sentencepiece(read_bytes(folder / "tokenizer.model"))
            pieces, keys = dict(enumerate(listed)), _sentencepiece_keys(adds_space)
        elif tokenizer:
            pieces, keys = _sentencepiece_from_json(tokenizer)
        else:
            raise MissingFileError(f"{folder} has no tokenizer.json or tokenizer.model")

        for token_id, piece in _added_pieces(folder, tokenizer, settings).items():
            if token_id not in pieces or pieces[token_id].kind != TokenType.UNKNOWN:
                pieces[token_id] = piece
        keys |= _token_arrays(pieces, size, scored=keys["model"] == "llama")
        keys |= _roles(keys["tokens"], settings, config)
        keys["add_bos_token"] = "bos_token_id" in keys and _adds_bos(tokenizer, settings)

        metadata = {_PREFIX + key: value for key, value in keys.items()}
        metadata |= _further_ends(metadata, read_json(folder / "generation_config.json"), config)
        return metadata | {"tokenizer.chat_template": _chat_template(folder, settings)}


def _steps(stage: Json | None) -> list[Json]:
    """One stage of tokenizer.json's pipeline, with its sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    (members,) = (value for key, value in stage.items() if key != "type")
    return [step for member in members for step in _steps(member)]


def _merges(model: Json) -> list[list[str]]:
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedError(f"the tokenizer model {quoted(model['type'])} is not supported")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _check_normalizers(tokenizer: Json, *allowed: str) -> None:
    for step in _steps(tokenizer.get("normalizer")):
        if step["type"] not in allowed:
            raise UnsupportedError(f"the text normalizer {quoted(step['type'])} is not supported")


def _byte_level(tokenizer: Json) -> tuple[Pieces, Json]:
    _check_normalizers(tokenizer, "NFC")  # GGUF cannot record it, and it leaves most text alone.
    model = tokenizer["model"]
    merges = [f"{left} {right}" for left, right in _merges(model)]
    pieces = {i: Piece(text, TokenType.NORMAL) for text, i in model["vocab"].items()}
    return pieces, {"model": "gpt2", "pre": _split_name(tokenizer), "merges": merges}


def _split_name(tokenizer: Json) -> str:
    """The name under which both trueno and llama.cpp cut text as this tokenizer does."""
    patterns: list[str] = []
    for step in _steps(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {
                "type": "Split",
                "pattern": {"Regex": regex},
                "behavior": "Isolated",
                "invert": False,
            }:
                patterns.append(regex)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += SPLITS["gpt-2"].patterns if step.get("use_regex", True) else ()
            case _:
                raise UnsupportedError(f"the pre-tokenizer {quoted(step)} is not supported")
    whole_words = bool(tokenizer["model"].get("ignore_merges"))
    for name, split in SPLITS.items():
        if (split.patterns, split.whole_words) == (tuple(patterns), whole_words):
            return name
    raise UnsupportedError(
        f"the pre-tokenizer that splits by {quoted(patterns)} with ignore_merges={whole_words} "
        "is not supported"
    )


def _sentencepiece_keys(adds_space: bool) -> Json:
    return {"model": "llama", "pre": "default", "add_space_prefix": adds_space}


def _sentencepiece_from_json(tokenizer: Json) -> tuple[Pieces, Json]:
    """transformers stores SentencePiece's scores as an order of merges; turn that back."""
    _check_normalizers(tokenizer, "Prepend", "Replace")
    model = tokenizer["model"]
    merges = _merges(model)
    if not model.get("byte_fallback"):
        raise UnsupportedError("BPE with neither ByteLevel nor byte_fallback is not supported")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}

    def piece(text: str) -> Piece:
        if text == model.get("unk_token"):
            return Piece(text, TokenType.UNKNOWN)
        if _BYTE_PIECE.fullmatch(text):
            return Piece(text, TokenType.BYTE)
        return Piece(text, TokenType.NORMAL, -float(ranks.get(text, len(merges))))

    adds_space = any(
        step.get("prepend") == _SPACE
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for stage in ("normalizer", "pre_tokenizer")
        for step in _steps(tokenizer.get(stage))
    )
    return {i: piece(text) for text, i in model["vocab"].items()}, _sentencepiece_keys(adds_space)


def _added_pieces(folder: Path, tokenizer: Json, settings: Json) -> Pieces:
    """Three generations of transformers list added tokens in three places."""
    added = {i: {"content": text} for text, i in read_json(folder / "added_tokens.json").items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    return {
        i: Piece(t["content"], TokenType.CONTROL if t.get("special") else TokenType.USER_DEFINED)
        for i, t in added.items()
    }


def _token_arrays(pieces: Pieces, size: int, scored: bool) -> Json:
    for token_id, piece in pieces.items():
        if not 0 <= token_id < size:
            raise InvalidValueError(
                f"token {quoted(piece.text)} has id {token_id}, but the model has {size} embeddings"
            )
        piece.text.encode()  # JSON can spell a lone surrogate, which GGUF cannot.
    padded = [pieces.get(i) or Piece(f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    return {
        "tokens": [piece.text for piece in padded],
        "token_type": [piece.kind.value for piece in padded],
        **({"scores": [piece.score for piece in padded]} if scored else {}),
    }


def _listed_ids(value: object) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int]


def _roles(tokens: list[str], settings: Json, config: Json) -> Json:
    ids = {text: i for i, text in enumerate(tokens)}
    keys = {}
    for role, name in (("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")):
        token = settings.get(f"{name}_token", "")
        text = token["content"] if isinstance(token, dict) else token
        for token_id in (*_listed_ids(ids.get(text)), *_listed_ids(config.get(f"{name}_token_id"))):
            if 0 <= token_id < len(tokens):
                keys[f"{role}_token_id"] = token_id
                break
    return keys


def _adds_bos(tokenizer: Json, settings: Json) -> bool:
    if settings.get("add_bos_token") is not None:
        return bool(settings["add_bos_token"])
    return not tokenizer or any(
        step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]
        for step in _steps(tokenizer.get("post_processor"))
    )


def _further_ends(metadata: Json, generation: Json, config: Json) -> Json:
    """Give a role to each end token that readers would not already stop at."""
    vocabulary = Vocabulary(metadata)
    ends = _listed_ids(generation.get("eos_token_id", config.get("eos_token_id")))
    further = sorted(set(ends).intersection(range(len(vocabulary.tokens))) - vocabulary.end_ids({}))
    if len(further) > len(_SPARE_END_ROLES):
        raise UnsupportedError(f"GGUF has no room for all of the end tokens {quoted(ends)}")
    return {
        f"{_PREFIX}{role}_token_id": i for role, i in zip(_SPARE_END_ROLES, further, strict=False)
    }


def _chat_template(folder: Path, settings: Json) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_bytes(folder / "chat_template.jinja").decode("utf-8-sig").replace("\r\n", "\n")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return template if isinstance(template, str) else None
