"""Text to token ids and back, from the vocabulary in a GGUF file."""

import codecs
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from trueno.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfRangeError,
    UnsupportedError,
)
from trueno.llm.text.byte_pairs import BytePairs
from trueno.llm.text.chat import ChatTemplate
from trueno.llm.text.editing import infill_of, turn_tokens
from trueno.llm.text.lengths import Encode, TooLongError, enough_of
from trueno.llm.text.literal_tokens import LiteralTokens, TokenSet, check_text
from trueno.llm.text.messages import Message, checked, take_pictures
from trueno.llm.text.picture_prompts import ROW_ID, fitted_pictures, placed, render_with_markers
from trueno.llm.text.sentence_pieces import SentencePieces
from trueno.llm.text.unigrams import Unigrams
from trueno.llm.text.vocabulary import Codec, Vocabulary, damaged
from trueno.llm.text.word_pieces import WordPieces
from trueno.llm.vision.projector import NO_PROJECTOR, PlacedPicture, Projector
from trueno.llm.vision.tower import ROW

Prompt: TypeAlias = str | Sequence[int] | npt.NDArray[np.integer[Any]] | Sequence[Message]

_CODECS: dict[str, Callable[[Vocabulary], Codec]] = {
    "gpt2": BytePairs,
    "llama": SentencePieces,
    "gemma4": SentencePieces,
    "bert": WordPieces,
    "t5": Unigrams,
}


class Tokenizer:
    """A model's vocabulary and chat template."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat_template: str | None = None,
        projector: Projector | str = NO_PROJECTOR,
    ) -> None:
        """In place of a `projector`, it takes the reason why the model has none."""
        self._projector = projector
        kind = vocabulary.value("model", str)
        if kind not in _CODECS:
            raise UnsupportedError(
                f"the tokenizer {kind!r} is not supported; "
                f"the supported ones are {', '.join(_CODECS)}"
            )
        self._codec = codec = _CODECS[kind](vocabulary)
        self._tokens = vocabulary.tokens
        self.template_source = chat_template
        self._literals = LiteralTokens(vocabulary)
        self._id_of_literal = vocabulary.literal
        self._literal_ids = frozenset(vocabulary.literal.values())
        self.control_ids = frozenset(vocabulary.control.values())

        self.bos_id = vocabulary.role_id("bos", codec.default_ids)
        self.eos_id = vocabulary.role_id("eos", codec.default_ids)
        is_bert = kind == "bert"
        self.separator_id = vocabulary.role_id("seperator", codec.default_ids) if is_bert else None
        """What ends a text in BERT's vocabularies, which have no EOS. The key is spelled so."""
        self.end_ids = vocabulary.end_ids(codec.default_ids)
        """The tokens that end a text or a turn."""
        self._infill = infill_of(vocabulary)
        self._turns = TokenSet(turn_tokens(vocabulary.control, self.end_ids, str(chat_template)))
        self._prompt_start: list[int] = []
        if vocabulary.value("add_bos_token", bool, codec.adds_bos):
            if self.bos_id is None:
                raise damaged("bos_token_id", "is missing, but prompts must start with it")
            self._prompt_start = [self.bos_id]

    @classmethod
    def from_metadata(
        cls, metadata: Mapping[str, Any], projector: Projector | str = NO_PROJECTOR
    ) -> Self:
        """Build the tokenizer that a GGUF file's metadata describes."""
        vocabulary = Vocabulary(metadata, () if isinstance(projector, str) else projector.tokens)
        return cls(vocabulary, metadata.get("tokenizer.chat_template"), projector)

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template_source)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of `text`, with no BOS. Control tokens count as such only with `special`."""
        return self._encode(check_text(text), special)

    def decode(self, ids: Iterable[SupportsIndex], special: bool = True) -> str:
        """The text that `ids` encode. Control tokens are spelled out, unless `special` is off."""
        pieces = []
        starts_stretch = True
        for at, token_id in enumerate(self.check_ids(ids)):
            piece = self.token_bytes(token_id, special)
            is_literal = token_id in self._literal_ids
            if starts_stretch and not is_literal and self._codec.adds_space(first=at == 0):
                piece = piece.removeprefix(b" ")
            pieces.append(piece)
            starts_stretch = is_literal
        return b"".join(pieces).decode(errors="replace")

    def encode_prompt(
        self,
        prompt: Prompt,
        *,
        special: bool = False,
        suffix: str | None = None,
        limit: int | None = None,
        **chat: Any,
    ) -> list[int]:
        """The ids that a model should see, for text, token ids or chat messages.

        Messages go through the template, with the options in `chat`, up to the start of the
        assistant's turn. They and text start with one BOS token if the file asks for it, and
        control tokens in them stay text, unless it is a text with `special`. With a `suffix`, the
        model is asked for what lies between the text and that. A prompt of far more than `limit`
        tokens is refused before all of it is tokenized. A picture gives placeholder tokens.
        """
        kinds = "a prompt must be text, a list of token ids or a list of messages"
        items = prompt if isinstance(prompt, str) else _as_list(prompt, kinds)
        if not isinstance(items, str) and (special or suffix is not None):
            raise InvalidValueError(f"{'special' if special else 'suffix'} needs a text as prompt")
        if isinstance(items, list) and items and isinstance(items[0], Mapping):
            return encode_chat(self, *take_pictures(items), limit, **chat)[0]
        if chat:
            raise InvalidValueError(f"{', '.join(chat)} needs a prompt that is a list of messages")
        if not isinstance(items, str):
            return self.check_ids(items)
        if suffix is None:
            return self._started(self.encode_within(items, special, limit))
        if not self._infill:
            raise UnsupportedError("suffix needs a model that has tokens to fill in the middle")
        before, after = (self.encode_within(text, special, limit) for text in (items, suffix))
        tokens = self._infill
        return self._started([tokens.prefix, *before, tokens.suffix, *after, tokens.middle])

    def encode_within(self, text: str, special: bool, limit: int | None) -> list[int]:
        """`encode`, which refuses a text of far more than `limit` tokens at once."""
        return self._encode_within(check_text(text), special, limit)

    def encode_editor_prompt(self, text: str, limit: int) -> list[int]:
        """A prompt whose control tokens count, except those that open or end a turn."""
        return self._started(self._encode_within(self._turns.escape(text), True, limit))

    def token_id(self, token: str) -> int | None:
        """The id of a token that is matched whole, such as <tool_call>, if there is one."""
        return self._id_of_literal.get(token)

    def token_bytes(self, token_id: int, special: bool = True) -> bytes:
        """What a token adds to a text. A control token adds nothing unless `special` is on."""
        if token_id in self.control_ids and not special:
            return b""
        if token_id in self._literal_ids:
            return self._tokens[token_id].encode()
        return self._codec.token_bytes(token_id)

    def check_ids(self, ids: Iterable[SupportsIndex]) -> list[int]:
        """`ids` as plain integers, each of which names a token."""
        return [self._check_id(item) for item in _as_list(ids, "token ids must come as a list")]

    def text_stream(self, special: bool = False) -> "TextStream":
        """A decoder for tokens that continue a prompt and arrive one by one."""
        return TextStream(lambda item: self.token_bytes(self._check_id(item), special))

    def __repr__(self) -> str:
        template = "a" if self.has_chat_template else "no"
        return (
            f"<Tokenizer: {self._codec.name}, {self.vocab_size:,} tokens, {template} chat template>"
        )

    @cached_property
    def template(self) -> ChatTemplate:
        """Compiled at first use, so that a broken template leaves text prompts working."""
        if not self.template_source:
            raise InvalidValueError("this model has no chat template: give the prompt as text")
        roles = {"bos_token": self.bos_id, "eos_token": self.eos_id}
        tokens = {role: "" if i is None else self._tokens[i] for role, i in roles.items()}
        return ChatTemplate(self.template_source, **tokens)

    @cached_property
    def byte_ids(self) -> dict[int, int]:
        """The token that spells each single byte."""
        spellings = enumerate(map(self.token_bytes, range(self.vocab_size)))
        return {spelling[0]: token for token, spelling in spellings if len(spelling) == 1}

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._prompt_start else self._prompt_start + ids

    def _encode_within(self, text: str, special: bool, limit: int | None) -> list[int]:
        return _within(text, limit, lambda part: self._encode(part, special))

    def _encode(self, text: str, special: bool, is_start: bool = True) -> list[int]:
        ids: list[int] = []
        for part in self._literals.split(text, control=special):
            is_first = is_start and not ids
            ids += [part] if isinstance(part, int) else self._codec.encode(part, first=is_first)
        return ids

    def _encode_around_rows(self, text: str) -> list[int]:
        first, *others = text.split(ROW)
        ids = self._encode(first, True)
        for stretch in others:
            ids += [ROW_ID, *self._encode(stretch, True, is_start=False)]
        return ids

    def _check_id(self, item: object) -> int:
        if not isinstance(item, int | np.integer) or isinstance(item, bool):
            raise InvalidTypeError(f"a token id must be an integer, not {reprlib.repr(item)}")
        token_id = operator.index(item)
        if not 0 <= token_id < self.vocab_size:
            raise OutOfRangeError(
                f"token id {token_id} is out of range: the vocabulary has {self.vocab_size} tokens"
            )
        return token_id


def encode_chat(
    tokenizer: Tokenizer,
    chat: Sequence[Message],
    sources: Sequence[object],
    limit: int | None,
    **options: Any,
) -> tuple[list[int], list[PlacedPicture]]:
    """`chat` and `sources` are what `take_pictures` gives."""
    escape, projector = tokenizer._literals.escape, tokenizer._projector
    if not sources:
        text = tokenizer.template.render(chat, escape, **options)
        return tokenizer._started(tokenizer._encode_within(text, True, limit)), []
    if isinstance(projector, str):
        raise UnsupportedError(f"this model takes no pictures: {projector}")
    tower = projector.tower
    if (marker := tokenizer.token_id(tower.marker)) is None:
        raise UnsupportedError(f"this model takes no pictures: it has no token {tower.marker}")
    pictures = fitted_pictures(projector, sources, limit)
    (text, *texts), numbers = render_with_markers(
        tokenizer.template, checked(chat), len(sources), tower, escape, **options
    )
    pictures = [pictures[number] for number in numbers]
    text += "".join(fit.spelling + after for (_, fit), after in zip(pictures, texts, strict=True))
    ids = tokenizer._started(_within(text, limit, tokenizer._encode_around_rows))
    placeholder = tokenizer.token_id(tower.placeholder) or marker
    return [placeholder if token == ROW_ID else token for token in ids], placed(ids, pictures)


def _within(text: str, limit: int | None, encode: Encode) -> list[int]:
    if limit is not None and len(enough_of(text, limit, encode)) < len(text):
        raise TooLongError("the prompt", f"over {limit} tokens", limit, "shorten it")
    return encode(text)


class TextStream:
    """Turns tokens into text as they arrive, in whole characters."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        return self._utf8.decode(self._token_bytes(token_id))

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, or else nothing."""
        return self._utf8.decode(b"", final=True)


def _as_list(items: Any, requirement: str) -> list[Any]:
    if hasattr(items, "tolist"):  # NumPy, PyTorch and CuPy arrays.
        items = items.tolist()
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise InvalidTypeError(f"{requirement}, not {reprlib.repr(items)}")
    return list(items)
