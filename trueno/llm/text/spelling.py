"""Questions about a vocabulary that readers and grammars both ask."""

import re

from trueno.llm.text.tokenizer import Tokenizer

# It merges with nothing, so what follows it is tokenized as in the middle of a text.
_ANCHOR = "\x02"


def continuation_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text` without the space that some vocabularies put before a text."""
    return tokenizer.encode(_ANCHOR + text)[len(tokenizer.encode(_ANCHOR)) :]


def control_tokens(tokenizer: Tokenizer, text: str) -> dict[str, int]:
    """The control tokens that `text` spells, the longest first."""
    ids = tokenizer.control_ids.intersection(tokenizer.encode(text, special=True))
    spelled = {tokenizer.token_bytes(token).decode(): token for token in ids}
    return dict(sorted(spelled.items(), key=lambda item: -len(item[0])))


def exact_ids(tokenizer: Tokenizer, text: bytes) -> list[int]:
    """Ids that spell just these bytes, even where the vocabulary would add or drop some."""
    ids = continuation_ids(tokenizer, text.decode(errors="ignore"))
    if b"".join(map(tokenizer.token_bytes, ids)) == text:
        return ids
    return [tokenizer.byte_ids[byte] for byte in text if byte in tokenizer.byte_ids]


def around_controls(tokenizer: Tokenizer, text: str) -> list[str | int]:
    """The ids of the control tokens that `text` spells, and the stretches between them."""
    controls = control_tokens(tokenizer, text)
    pattern = "|".join(map(re.escape, controls)) or "(?!)"
    return [controls.get(piece, piece) for piece in re.split(f"({pattern})", text) if piece]


def written_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids with which a model would write `text` in mid-reply, control tokens and all."""
    ids = []
    for piece in around_controls(tokenizer, text):
        ids += [piece] if isinstance(piece, int) else exact_ids(tokenizer, piece.encode())
    return ids
