"""The `tokenizers` package, driven through tokenizer.json, which versions 0.23 and 1.x share."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from trueno.core.errors import InvalidValueError
from trueno.core.optional import require

Step: TypeAlias = Mapping[str, Any]

# Only a batch lets other threads run meanwhile, but it also starts a pool of its own.
_LONG_TEXT = 2**14


class TextPipeline:
    """Normalizes text, cuts it into words, and has a model turn each word into ids."""

    def __init__(self, normalizer: Step | None, cuts: Sequence[Step], model: Step) -> None:
        tokenizers = require("tokenizers", "this model's vocabulary")
        description: Step = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
            "model": model,
        }
        with _blaming_the_vocabulary():
            built = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._encoder = built.compile() if hasattr(built, "compile") else built

    def encode(self, text: str) -> list[int]:
        with _blaming_the_vocabulary():
            if len(text) < _LONG_TEXT:
                return list(self._encoder.encode(text).ids)
            return list(self._encoder.encode_batch([text])[0].ids)


@contextmanager
def _blaming_the_vocabulary() -> Iterator[None]:
    """Version 0.23 raises plain exceptions, and a panic in Rust is not even one of those."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise InvalidValueError(f"the vocabulary is damaged: {error}") from error
        raise
