"""Translates a transformers tokenizer into GGUF's `tokenizer.*` keys."""

from contextlib import nullcontext, suppress
from pathlib import Path

from gguf.constants import TokenType

from trueno.core.errors import InvalidValueError, MissingFileError, UnsupportedError
from trueno.llm.convert.sentencepiece_model import Piece, parse_sentencepiece
from trueno.llm.convert.tokenizer_json import (
    Json,
    Pieces,
    sentencepiece_keys,
    steps,
    translate_tokenizer,
    word_pieces,
)
from trueno.llm.files.checkpoint import read_bytes, read_json, well_formed
from trueno.llm.files.reading import quoted
from trueno.llm.text.vocabulary import SPACE, Strip, Vocabulary

_PREFIX = "tokenizer.ggml."
_SPARE_END_ROLES = ("eot", "eom")
# GGUF's name of each role, misspelling included, and the name in transformers.
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_BERT_ROLES = {"bos": "cls", "seperator": "sep", "unknown": "unk", "padding": "pad", "mask": "mask"}
# Early tokenizer_config.json files leave these to the tokenizer's class.
_USUAL_TOKENS = {("bert", name): f"[{name.upper()}]" for name in _BERT_ROLES.values()}
_USUAL_TOKENS |= {("t5", "bos"): "<s>", ("t5", "eos"): "</s>"}


def translate_vocabulary(folder: Path, config: Json, size: int) -> Json:
    """The keys of a vocabulary padded to `size`, which is the embedding's count of rows."""
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    with well_formed("the tokenizer"):
        pieces, keys = _own_pieces(folder, tokenizer, settings)
        # A text model may lack the last ones, such as Gemma 3's token for an image.
        added = {i: t for i, t in _added_tokens(folder, tokenizer, settings).items() if i < size}
        pieces |= {i: _added_piece(token, pieces.get(i)) for i, token in added.items()}
        keys |= _token_arrays(pieces, size, scored=keys["model"] in ("llama", "t5"))
        keys["trueno.token_strips"] = [_strip(added[i]) if i in added else 0 for i in range(size)]
        keys = _roles(keys, settings, config) | keys
        keys["add_bos_token"] = "bos_token_id" in keys and _adds_bos(tokenizer, settings)
        if keys["model"] == "t5":  # How llama.cpp learns of the two </s> inside a pair.
            keys |= {"seperator_token_id": keys.get("eos_token_id"), "add_sep_token": True}

        metadata = {_PREFIX + key: value for key, value in keys.items() if value is not None}
        metadata |= _further_ends(metadata, read_json(folder / "generation_config.json"), config)
        return metadata | {"tokenizer.chat_template": _chat_template(folder, settings)}


def _own_pieces(folder: Path, tokenizer: Json, settings: Json) -> tuple[Pieces, Json]:
    """From the file that transformers would prefer, or else from the one that it was made of."""
    has_original = (folder / "tokenizer.model").exists()
    if tokenizer:
        with suppress(UnsupportedError) if has_original else nullcontext():
            return translate_tokenizer(tokenizer, settings)
    if has_original:
        listed, adds_space = parse_sentencepiece(read_bytes(folder / "tokenizer.model"))
        prefix = "first" if settings.get("legacy") is False else "each"
        adds_space = adds_space and settings.get("add_prefix_space") is not False
        return dict(enumerate(listed)), sentencepiece_keys(prefix if adds_space else "never")
    if (folder / "vocab.txt").exists():
        lines = read_bytes(folder / "vocab.txt").decode().removesuffix("\n").split("\n")
        return word_pieces({line.rstrip("\r"): i for i, line in enumerate(lines)}, settings)
    raise MissingFileError(f"{folder} has no tokenizer.json or tokenizer.model")


def _added_tokens(folder: Path, tokenizer: Json, settings: Json) -> dict[int, Json]:
    """Three generations of transformers list added tokens in three places."""
    added = {i: {"content": text} for text, i in read_json(folder / "added_tokens.json").items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    return added | {token["id"]: token for token in tokenizer.get("added_tokens", [])}


def _added_piece(token: Json, own: Piece | None) -> Piece:
    # Gemma lists its runs of spaces, spelled as no text spells them. Merges are what makes them.
    if own and (own.kind == TokenType.UNKNOWN or not own.text.strip(SPACE)):
        return own
    kind = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED
    return Piece(token["content"], kind)


def _strip(token: Json) -> int:
    return bool(token.get("lstrip")) * Strip.BEFORE + bool(token.get("rstrip")) * Strip.AFTER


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


def _roles(vocabulary: Json, settings: Json, config: Json) -> Json:
    tokens, kind = vocabulary["tokens"], vocabulary["model"]
    ids = {text: i for i, text in enumerate(tokens)}
    keys = {}
    for role, name in (_BERT_ROLES if kind == "bert" else _ROLES).items():
        token = settings.get(f"{name}_token", _USUAL_TOKENS.get((kind, name), ""))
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
        "cls" in step or ("single" in step and "SpecialToken" in step["single"][0])
        for step in steps(tokenizer, "post_processor")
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
    template = template or read_json(folder / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None
