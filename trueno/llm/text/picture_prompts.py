"""A chat with pictures: from its template's text to tokens, with room for each picture's rows."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.llm.files.reading import blaming
from trueno.llm.text.abandonment import check_wanted
from trueno.llm.text.chat import ChatTemplate
from trueno.llm.text.lengths import TooLongError
from trueno.llm.text.messages import PICTURE_SIGN, Chat, picture_numbers, text_of
from trueno.llm.vision.pictures import Picture
from trueno.llm.vision.projector import PlacedPicture, Projector
from trueno.llm.vision.tower import ROW, Fit, Tower

#: Among token ids, one of a tower's rows.
ROW_ID = -1


def fitted_pictures(
    projector: Projector, sources: Sequence[object], limit: int | None
) -> list[tuple[Picture, Fit]]:
    """Reading stops as soon as the pictures alone have more than `limit` tokens."""
    pictures, rows = [], 0
    for number, source in enumerate(sources, 1):
        check_wanted()
        with blaming(f"picture {number}"):
            picture = Picture(source)
            fit = projector.fit(picture)
        pictures.append((picture, fit))
        rows += fit.spelling.count(ROW)
        if limit is not None and rows > limit:
            advice = "send fewer pictures, or load the model with fewer image_tokens"
            raise TooLongError("the prompt", f"over {limit} tokens", limit, advice)
    return pictures


def render_with_markers(
    template: ChatTemplate,
    chat: Chat,
    count: int,
    tower: Tower,
    escape: Callable[..., str],
    /,
    **options: Any,
) -> tuple[list[str], list[int]]:
    """The prompt's text around the `count` pictures, and their numbers in their order there.

    Many templates leave out the pictures of a tool's result, and some know of none at all. Those
    pictures are then written into the text of their messages.
    """
    chat = template.repaired(chat)
    numbers = [number for message in chat for number in picture_numbers(message)]
    if len(numbers) != len(set(numbers)) or len(numbers) != count:
        raise InvalidValueError("the text is not valid Unicode: it has a lone surrogate")
    mention = tower.mention.format(tower.marker)

    def escape_around_pictures(text: str, role: str = "system") -> str:
        return mention.join(escape(part, role) for part in PICTURE_SIGN.split(text))

    failure = InvalidValueError("the chat template leaves out a picture")
    for roles_with_parts in ({message["role"] for message in chat}, {"user"}, set()):
        shown = [
            message | {"content": text_of(message)}
            if picture_numbers(message) and message["role"] not in roles_with_parts
            else message
            for message in chat
        ]
        try:
            texts = template.render(shown, escape_around_pictures, **options).split(tower.marker)
        except InvalidValueError as error:
            failure = error
        else:
            if len(texts) == len(numbers) + 1:
                return texts, numbers
    raise failure


def placed(ids: Sequence[int], pictures: Sequence[tuple[Picture, Fit]]) -> list[PlacedPicture]:
    positions = np.flatnonzero(np.array(ids) == ROW_ID)
    ends = accumulate((fit.spelling.count(ROW) for _, fit in pictures), initial=0)
    return [
        PlacedPicture(picture, fit, positions[start:end])
        for (picture, fit), (start, end) in zip(pictures, pairwise(ends), strict=True)
    ]
