"""Where in a chat's tokens a later prompt is likely to part from it.

Only the template knows, so this renders a few likely prompts and compares their tokens.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trueno.core.errors import TruenoError
from trueno.llm.text.prompts import frame
from trueno.llm.text.tokenizer import Tokenizer

_QUESTION = {"role": "user", "content": "\N{SECTION SIGN}"}
_ANSWER = {"role": "assistant", "content": "\N{SECTION SIGN}"}


def branch_points(
    tokenizer: Tokenizer, chat: Sequence[Any], options: Mapping[str, Any], ids: Sequence[int]
) -> list[int]:
    """After the system prompt and tools, before the last message, and before the reply."""
    options = {**options, "continue_final_message": False}
    is_system = [message["role"] in ("system", "developer") for message in chat]
    points = []
    # In place of a tool's result, a question also shows where earlier reasoning will be dropped.
    for kept in {[*is_system, False].index(False), len(chat) - 1}:
        with suppress(TruenoError):  # A template may refuse that order of roles.
            other = frame(tokenizer, [*chat[:kept], _QUESTION], options).ids
            points.append(_common_length(ids, other))
    with suppress(TruenoError):
        points.append(len(ids) - _dropped_opening(tokenizer, options.get("template")))
    return points


def _dropped_opening(tokenizer: Tokenizer, variables: object) -> int:
    """The tokens that open a reply, such as <think>, and that the next turn leaves out."""
    first = frame(tokenizer, [_QUESTION], {"template": variables}).ids
    second = frame(tokenizer, [_QUESTION, _ANSWER, _QUESTION], {"template": variables}).ids
    return len(first) - _common_length(first, second)


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
