"""The tokens that editors need: those that fill in the middle, and those that mark turns."""

import re
from typing import NamedTuple

from trueno.llm.text.vocabulary import Vocabulary


class Infill(NamedTuple):
    """A prompt is `prefix`, the text before the gap, `suffix`, the text after it, and `middle`."""

    prefix: int
    suffix: int
    middle: int


#: The keys of GGUF's metadata, today's and the older ones.
_ROLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))
#: Most files don't name them, so they are known by their spelling too.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
)
# They end a completion, but in a prompt they only part one file from the next.
_FILE_SEPARATOR = re.compile("fim|repo|file", re.IGNORECASE)
# For a template that puts its markers together from a role's name, or a model with no template.
_TURN_WORD = re.compile("im_start|turn|header_id|role|system|user|assistant", re.IGNORECASE)


def infill_of(vocabulary: Vocabulary) -> Infill | None:
    candidates = [[vocabulary.role_id(role, {}) for role in roles] for roles in _ROLES]
    for spellings in _SPELLINGS:
        candidates.append([vocabulary.literal.get(s, vocabulary.plain.get(s)) for s in spellings])
    for ids in candidates:
        found = [token for token in ids if token is not None]
        if len(found) == len(ids):
            return Infill(*found)
    return None


def turn_tokens(control: dict[str, int], end_ids: frozenset[int], template: str) -> list[str]:
    """The control tokens that open or end a turn."""
    return [
        token
        for token, token_id in control.items()
        if (token_id in end_ids or token in template or _TURN_WORD.search(token))
        and not _FILE_SEPARATOR.search(token)
    ]
