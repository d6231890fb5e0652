"""The turns of a chat, of which the oldest are forgotten when the context fills."""

from collections.abc import Mapping, Sequence
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.llm.model import DEFAULT_MAX_TOKENS, Model
from trueno.llm.text.chat import Message


def as_messages(prompt: str | Sequence[Any], system: str | None = None) -> list[Message]:
    """Text as a user's message. `system` goes first, unless the messages bring their own."""
    messages: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    if system is None or any(message.get("role") == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


class Conversation:
    def __init__(
        self, model: Model, system: str | None, variables: Mapping[str, Any] | None
    ) -> None:
        self.model, self._system, self._variables = model, system, variables
        self._turns: list[tuple[str, str]] = []

    def prompt(self, question: str, first_turn: int = 0) -> list[Message]:
        messages = [
            {"role": role, "content": content}
            for turn in (*self._turns[first_turn:], (question,))
            for role, content in zip(("user", "assistant"), turn, strict=False)
        ]
        return as_messages(messages, self._system)

    def remember(self, question: str, answer: str) -> None:
        self._turns.append((question, answer))

    def make_room(self, question: str, max_tokens: int | None) -> int:
        """Forget the fewest turns that leave room to answer `question`, and return how many."""
        context, turns = self.model.context, len(self._turns)

        def length(first_turn: int) -> int:
            messages = self.prompt(question, first_turn)
            return len(self.model.tokenizer.encode_prompt(messages, template=self._variables))

        if (alone := length(turns)) >= context:
            raise InvalidValueError(
                f"this message takes {alone} tokens, but the context holds {context}; "
                "shorten it, or start again with a larger --context"
            )
        room = min(max_tokens or DEFAULT_MAX_TOKENS, context // 2)
        forgotten = next((n for n in range(turns) if length(n) + room <= context), turns)
        del self._turns[:forgotten]
        return forgotten
