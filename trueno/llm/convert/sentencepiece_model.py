"""Reads SentencePiece's tokenizer.model, a protocol buffer, with no package for either."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import TokenType

from trueno.core.errors import UnsupportedError

# Field numbers in sentencepiece_model.proto, one line for each message.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM = 3
_CHARACTER_MAP, _ADDS_SPACE = 2, 3

_UNIGRAM, _BPE = 1, 2
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Piece(NamedTuple):
    text: str
    kind: TokenType  # GGUF numbers the kinds as SentencePiece does.
    score: float = 0.0


def parse_sentencepiece(content: bytes) -> tuple[list[Piece], bool]:
    """The pieces in order of id, and whether a space goes before the text."""
    model = _fields(content)
    trainer, normalizer = (_last_values(b"".join(model[key])) for key in (_TRAINER, _NORMALIZER))
    if trainer.get(_ALGORITHM, _UNIGRAM) != _BPE:
        raise UnsupportedError(
            "SentencePiece's unigram, word and character models are not supported"
        )
    if normalizer.get(_CHARACTER_MAP):
        raise UnsupportedError("a SentencePiece model that normalizes its text is not supported")
    pieces = [
        Piece(
            piece[_TEXT].decode(),
            TokenType(piece.get(_KIND, TokenType.NORMAL)),
            np.frombuffer(piece.get(_SCORE, bytes(4)), "<f4").item(),
        )
        for piece in map(_last_values, model[_PIECES])
    ]
    return pieces, bool(normalizer.get(_ADDS_SPACE, True))


def _last_values(message: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _fields(message).items()}


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """Each field's values, as integers or raw bytes."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            fields[number].append(value)
            continue
        if wire_type == _DELIMITED:
            size, position = _varint(message, position)
        elif (size := _FIXED_SIZES.get(wire_type, 0)) == 0:
            raise ValueError(f"a field has the wire type {wire_type}")
        if position + size > len(message):
            raise ValueError("a field runs past the end")
        fields[number].append(message[position : position + size])
        position += size
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number runs past the end")
