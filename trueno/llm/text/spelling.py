"""Two questions about a vocabulary that readers and grammars both ask."""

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
