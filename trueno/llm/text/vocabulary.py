"""The tokens of a GGUF file, checked, and what each kind of vocabulary must do with them."""

import reprlib
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from gguf import TokenType

from trueno.core.errors import InvalidValueError

T = TypeVar("T")

# Files often omit these from their metadata or mistype them, so llama.cpp goes by name too.
_END_TOKENS = frozenset(
    (
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<end_of_turn>",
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


class Codec(Protocol):
    """One kind of vocabulary: how plain text becomes ids, and an id becomes bytes."""

    name: str
    adds_bos: bool
    """Whether a prompt starts with BOS when the file doesn't say."""
    adds_space: bool
    """Whether `encode` puts a space before the text."""
    default_ids: Mapping[str, int]
    """The ids of roles such as `bos` when the file names none."""

    def encode(self, text: str) -> list[int]: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class Vocabulary:
    """The `tokenizer.ggml.*` keys of a file's metadata."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens = self.array("tokens", str)
        if not self.tokens:
            raise damaged("tokens", "is empty")
        self.types = self.per_token("token_type", int, default=TokenType.NORMAL.value)
        ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        self._named_ends = {token: ids[token] for token in _END_TOKENS if token in ids}
        self.control = self._of_type(TokenType.CONTROL, TokenType.UNKNOWN) | self._named_ends
        """Tokens that give a prompt its structure, and that text must not turn into."""
        self.literal = self._of_type(TokenType.USER_DEFINED) | self.control
        """Tokens that are matched whole and spelled as they are: these and the likes of <think>."""
        self.plain = {token: i for token, i in ids.items() if token and token not in self.control}
        """The tokens that text may turn into."""

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A scalar, which is required unless it has a default."""
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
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
        return frozenset(i for i in (*declared, *self._named_ends.values()) if i is not None)

    def _of_type(self, *types: TokenType) -> dict[str, int]:
        return {
            token: token_id
            for token_id, token in enumerate(self.tokens)
            if self.types[token_id] in types and token
        }


def damaged(key: str, problem: str) -> InvalidValueError:
    return InvalidValueError(f"the vocabulary is damaged: tokenizer.ggml.{key} {problem}")


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
