"""The turns of a chat, of which the oldest are forgotten when the context fills."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.files import atomic_path, file_errors
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model
from trueno.llm.text.messages import Message

_SAVED_FORM = "a JSON object whose \"messages\" are a user's and an assistant's texts in turns"


def as_messages(prompt: str | Sequence[Any], system: str | None = None) -> list[Message]:
    """Text as a user's message. `system` goes first, unless the messages bring their own."""
    messages: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    if system is None or any(message.get("role") == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


class Turn(NamedTuple):
    question: str
    answer: str


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    #: How many of the oldest turns the model no longer sees. They are still saved.
    forgotten: int = 0

    def prompt(self, question: str) -> list[Message]:
        return [*self._messages(self.forgotten), *as_messages(question)]

    def make_room(self, model: Model, question: str, settings: Mapping[str, Any]) -> int:
        """Forget the fewest turns that leave room to answer `question`, and return how many."""

        def length(first_turn: int) -> int:
            messages = [*self._messages(first_turn), *as_messages(question)]
            return len(model.tokenizer.encode_prompt(messages, template=settings.get("template")))

        if (alone := length(len(self.turns))) >= model.context:
            raise InvalidValueError(
                f"this message takes {alone} tokens, but the context holds {model.context}; "
                "shorten it, or start again with a larger --context"
            )
        room = min(settings.get("max_tokens") or DEFAULT_MAX_TOKENS, model.context // 2)
        before = self.forgotten
        while self.forgotten < len(self.turns) and length(self.forgotten) + room > model.context:
            self.forgotten += 1
        return self.forgotten - before

    def save(self, path: Path) -> None:
        """It replaces an earlier chat, but no other file."""
        if path.exists():
            try:
                Conversation.load(path)
            except InvalidValueError:
                raise FileAccessError(f"{path} is not a saved chat; name another file") from None
        content = json.dumps({"messages": self._messages(0)}, ensure_ascii=False, indent=2)
        with atomic_path(path) as partial:
            partial.write_text(content + "\n", "utf-8", "backslashreplace")

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        with file_errors("read", path):
            content = path.read_bytes()
        try:
            saved = json.loads(content)
            messages = saved if isinstance(saved, list) else saved["messages"]
            roles = [message["role"] for message in messages]
            texts = [message["content"] for message in messages]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InvalidValueError(f"{path} is not a saved chat, which is {_SAVED_FORM}") from None
        first = 1 if roles[:1] == ["system"] else 0
        in_turns = roles[first:] == ["user", "assistant"] * (len(roles[first:]) // 2)
        if not in_turns or not all(isinstance(text, str) for text in texts):
            raise InvalidValueError(f"{path} is not a saved chat, which is {_SAVED_FORM}")
        turns = list(map(Turn, texts[first::2], texts[first + 1 :: 2]))
        return cls(texts[0] if first else None, turns)

    def _messages(self, first_turn: int) -> list[Message]:
        messages = []
        for turn in self.turns[first_turn:]:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.answer})
        return as_messages(messages, self.system)
