"""The tokens of a GGUF file, checked, and what each kind of vocabulary must do with them."""

import re
import reprlib
from collections.abc import Collection, Mapping
from enum import IntFlag
from typing import Any, Protocol, TypeVar

from gguf import TokenType

from trueno.core.errors import InvalidValueError

T = TypeVar("T")

SPACE = "\u2581"
"""How SentencePiece spells a space."""

# Files often omit these from their metadata or mistype them, so llama.cpp goes by name too.
_END_TOKENS = frozenset(
    (
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|eot|>",
        "<|observation|>",
        "<|flush|>",
        "<|calls|>",
        "<|ifm|im_end|>",
        "[EOS]",
        "[e~[",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<eos>",
        "<end_of_utterance>",
        "<EOT>",
        "_<EOT>",
        "[EOT]",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "<|fim_pad|>",
        "<|repo_name|>",
        "<|file_sep|>",
    )
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A template may put a marker together from a role's name, so markers are known by their look too.
_MARKER = re.compile(r"<[|\uff5c]|[|\uff5c]>|^\W+(system|user|assistant|model|tool)\W+$", re.I)


class Strip(IntFlag):
    """The sides on which a literal token swallows white space."""

    BEFORE = 1
    AFTER = 2


class Codec(Protocol):
    """One kind of vocabulary: how plain text becomes ids, and an id becomes bytes."""

    name: str
    adds_bos: bool
    """Whether a prompt starts with BOS when the file doesn't say."""
    default_ids: Mapping[str, int]
    """The ids of roles such as `bos` when the file names none."""

    def adds_space(self, first: bool) -> bool:
        """Whether `encode` puts a space before a stretch of text."""

    def encode(self, text: str, first: bool) -> list[int]:
        """The ids of a stretch of text, which is `first` unless a literal token comes before it."""

    def token_bytes(self, token_id: int) -> bytes: ...


class Vocabulary:
    """The `tokenizer.ggml.*` keys of a file's metadata.

    Those that go on with `trueno.` hold what tokenizer.json says and GGUF has no key for.
    """

    def __init__(self, metadata: Mapping[str, Any], more_control: Collection[str] = ()) -> None:
        """The tokens in `more_control` count as control tokens, whatever the file says."""
        self._metadata = metadata
        if metadata.get("tokenizer.ggml.model") == "gemma4":
            # The model needs its BOS, though published files say otherwise. llama.cpp adds it too.
            self._metadata = {**metadata, "tokenizer.ggml.add_bos_token": True}
        self.tokens = self.array("tokens", str)
        if not self.tokens:
            raise damaged("tokens", "is empty")
        self.types = self.per_token("token_type", int, default=TokenType.NORMAL.value)
        ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        self._named_ends = {token: ids[token] for token in _END_TOKENS if token in ids}
        self.control = self._of_type(TokenType.CONTROL, TokenType.UNKNOWN) | self._named_ends
        """Tokens that give a prompt its structure, and that text must not turn into."""
        self.control |= {token: ids[token] for token in more_control if token in ids}
        self.literal = self._of_type(TokenType.USER_DEFINED) | self.control
        """Tokens that are matched whole and spelled as they are: these and the likes of <think>."""
        template = str(metadata.get("tokenizer.chat_template", ""))
        self.markers = self.control.keys() | {t for t in self.literal if _is_marker(t, template)}
        """Control tokens, and those that the chat template uses as if they were."""
        self.plain = {token: i for token, i in ids.items() if token and token not in self.markers}
        """The tokens that a codec may turn text into."""

    def has(self, key: str) -> bool:
        return f"tokenizer.ggml.{key}" in self._metadata

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        if (value := self.value(key, str, default)) not in choices:
            raise damaged(key, f"is {reprlib.repr(value)}, not one of {', '.join(choices)}")
        return value

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A scalar, which is required unless it has a default."""
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if isinstance(value, bytes):  # An array of bytes, on its way to being written.
            value = list(value)
        if value is None:
            raise damaged(key, "is missing")
        if not isinstance(value, kind):
            raise damaged(key, f"should be of type {kind.__name__}, not {reprlib.repr(value)}")
        return value

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values: list[T] = self.value(key, list, default)
        if not all(issubclass(found, kind) for found in set(map(type, values))):
            raise damaged(key, f"should hold only values of type {kind.__name__}")
        if kind is str and not is_unicode("".join(values)):  # type: ignore[arg-type]
            raise damaged(key, "holds text that is not UTF-8")
        return values

    def per_token(self, key: str, kind: type[T], default: T) -> list[T]:
        values = self.array(key, kind, [default] * len(self.tokens))
        if len(values) != len(self.tokens):
            raise damaged(key, f"has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def role_id(self, role: str, defaults: Mapping[str, int]) -> int | None:
        """The id of the token with a role such as `bos`, if there is one."""
        key = f"{role}_token_id"
        token_id = self.value(key, int, defaults.get(role, -1))
        if token_id in (-1, 2**32 - 1):  # How converters write "none".
            return None
        if not 0 <= token_id < len(self.tokens):
            raise damaged(key, f"is {token_id}, but there are {len(self.tokens)} tokens")
        return token_id

    def end_ids(self, defaults: Mapping[str, int]) -> frozenset[int]:
        declared = (self.role_id(role, defaults) for role in _END_ROLES)
        named = dict(self._named_ends)
        if {"<|return|>", "<|call|>"} <= named.keys():  # gpt-oss goes on to its next message.
            named.pop("<|end|>", None)
        return frozenset(i for i in (*declared, *named.values()) if i is not None)

    def strips(self) -> dict[str, int]:
        """The `Strip` of each literal token."""
        if self.has("trueno.token_strips"):
            strips = self.per_token("trueno.token_strips", int, default=0)
            return {token: strips[i] for token, i in self.literal.items()}
        # llama.cpp's converter drops this setting, and its reader puts it back by the model's name.
        if re.search("phi-?3", str(self._metadata.get("general.name")), re.I):
            return dict.fromkeys(
                self.literal.keys() - {"<unk>", "<s>", "<|endoftext|>"}, Strip.AFTER
            )
        return {}

    def _of_type(self, *types: TokenType) -> dict[str, int]:
        wanted = set(map(int, types))
        ids = (i for i, kind in enumerate(self.types) if kind in wanted)
        return {self.tokens[i]: i for i in ids if self.tokens[i]}


def _is_marker(token: str, template: str) -> bool:
    """Words, signs and runs of white space are in any template, and mark nothing."""
    is_plain = len(token) < 3 or token.isspace() or token.strip().isalnum()
    return bool(_MARKER.search(token)) or (not is_plain and token in template)


def damaged(key: str, problem: str) -> InvalidValueError:
    return InvalidValueError(f"the vocabulary is damaged: tokenizer.ggml.{key} {problem}")


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
