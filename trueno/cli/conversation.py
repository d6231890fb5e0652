"""The turns of a chat, of which the oldest are forgotten when the context fills."""

import base64
import json
import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.files import atomic_path, file_errors
from trueno.llm.files.reading import blaming
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model
from trueno.llm.text.messages import Message
from trueno.llm.vision.pictures import file_content

_SAVED_FORM = "a JSON object whose \"messages\" are a user's and an assistant's texts in turns"


def as_messages(prompt: str | Sequence[Any], system: str | None = None) -> list[Message]:
    """Text as a user's message. `system` goes first, unless the messages bring their own."""
    messages: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    if system is None or any(message.get("role") == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


class Question(NamedTuple):
    text: str
    #: As data URLs, so that a saved chat holds them.
    pictures: Sequence[str] = ()


def data_url(path: str | Path) -> str:
    with blaming(path):
        content = file_content(Path(path))
    return f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(content).decode()}"


def user_message(question: Question) -> Message:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in question.pictures]
    content = [*parts, {"type": "text", "text": question.text}] if parts else question.text
    return {"role": "user", "content": content}


def _question_of(content: Any) -> Question:
    """The reverse of `user_message`."""
    if isinstance(content, str):
        return Question(content)
    *pictures, text = content
    return Question(text["text"], [part["image_url"]["url"] for part in pictures])


class Turn(NamedTuple):
    question: Question
    answer: str


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    #: How many of the oldest turns the model no longer sees. They are still saved.
    forgotten: int = 0

    def prompt(self, question: Question) -> list[Message]:
        return [*self._messages(self.forgotten), user_message(question)]

    def make_room(self, model: Model, question: Question, settings: Mapping[str, Any]) -> int:
        """Forget the fewest turns that leave room to answer `question`, and return how many."""

        def length(first_turn: int) -> int:
            messages = [*self._messages(first_turn), user_message(question)]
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
            first = 1 if roles[:1] == ["system"] else 0
            contents = [message["content"] for message in messages]
            questions = [*map(_question_of, contents[first::2])]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InvalidValueError(f"{path} is not a saved chat, which is {_SAVED_FORM}") from None
        answers = contents[first + 1 :: 2]
        texts = [*contents[:first], *(question.text for question in questions), *answers]
        in_turns = roles[first:] == ["user", "assistant"] * (len(roles[first:]) // 2)
        if not in_turns or not all(isinstance(text, str) for text in texts):
            raise InvalidValueError(f"{path} is not a saved chat, which is {_SAVED_FORM}")
        return cls(contents[0] if first else None, list(map(Turn, questions, answers)))

    def _messages(self, first_turn: int) -> list[Message]:
        messages: list[Message] = []
        for turn in self.turns[first_turn:]:
            messages.append(user_message(turn.question))
            messages.append({"role": "assistant", "content": turn.answer})
        return as_messages(messages, self.system)
