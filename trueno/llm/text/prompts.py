"""From a prompt and its options to token ids, and to the rules for reading their reply."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.numbers import whole_number
from trueno.llm.text.dialects import dialect_of
from trueno.llm.text.grammars import Grammars, answer_source
from trueno.llm.text.messages import checked, take_pictures, text_of
from trueno.llm.text.reader import ReplyRules
from trueno.llm.text.reasoning import THINK_TAGS, Thinking, thinking_of
from trueno.llm.text.stopping import checked_stops
from trueno.llm.text.tokenizer import Prompt, Tokenizer, encode_chat
from trueno.llm.text.tools import Tools
from trueno.llm.vision.projector import PlacedPicture

#: Enough tokens to hold a marker and the space after it.
_TAIL_TOKENS = 16


class Framed(NamedTuple):
    ids: list[int]
    tools: Tools | None
    is_chat: bool
    #: The part of the reply that the prompt holds already.
    begun: str | None
    pictures: Sequence[PlacedPicture] = ()


def frame(
    tokenizer: Tokenizer, prompt: Prompt, options: Mapping[str, Any], limit: int | None = None
) -> Framed:
    """A prompt of far more than `limit` tokens is refused before all of it is tokenized."""
    first = prompt[0] if isinstance(prompt, Sequence) and prompt else None
    if not isinstance(prompt, str) and isinstance(first, str | list):
        raise InvalidTypeError(
            f"a prompt is one text, list of token ids or chat, not {reprlib.repr(prompt)}; to run "
            "several together, use: await asyncio.gather(*(model.generate(p) for p in prompts))"
        )
    given: Any = prompt
    is_chat, tools = isinstance(first, Mapping), None
    given, sources = take_pictures(given) if is_chat else (given, [])
    settings = {name: options[name] for name in ("template", "tools") if options.get(name)}
    if continues := _switch(options, "continue_final_message"):
        settings["continue_final_message"] = True
    choice = options.get("tool_choice") or "auto"
    if "tools" in settings or choice not in ("auto", "none") or (is_chat and _has_calls(given)):
        if not is_chat:
            raise InvalidValueError("tools needs a prompt that is a list of messages")
        parallel = _switch(options, "parallel_tool_calls", True)
        tools = Tools.of(dialect_of(tokenizer), settings.get("tools", []), choice, parallel)
        given, settings["tools"] = tools.fitted(given), tools.offered or None
    special, suffix = _switch(options, "special"), options.get("suffix")
    if is_chat and not special and suffix is None:
        ids, pictures = encode_chat(tokenizer, given, sources, limit, **settings)
    else:
        ids = tokenizer.encode_prompt(
            given, special=special, suffix=suffix, limit=limit, **settings
        )
        pictures = []
    if not ids:
        raise InvalidValueError("the prompt is empty: it needs at least one token")
    begun = text_of(checked(given[-1:])[0]) if continues else None
    return Framed(ids, tools if options.get("tools") else None, is_chat, begun, pictures)


def reply_rules(
    tokenizer: Tokenizer, grammars: Grammars, prompt: Framed, options: Mapping[str, Any]
) -> ReplyRules:
    stop, tools = checked_stops(options.get("stop")), prompt.tools
    answer, budget = answer_source(options), _reasoning_budget(options)
    known = thinking_of(tokenizer.template_source or "")
    marks = known or THINK_TAGS
    tail, begun = tokenizer.decode(prompt.ids[-_TAIL_TOKENS:]).rstrip(), prompt.begun or ""
    is_thinking = tail.endswith(marks.opener) or (
        begun.rfind(marks.opener) > begun.rfind(marks.closer)
    )
    split = _switch(options, "split_reasoning") or tools is not None
    thinking: Thinking | None = marks
    whole = None
    if answer or (tools and tools.required):
        # Only the answer is held to the grammar, and reasoning must be asked for or under way.
        is_fresh = prompt.is_chat and prompt.begun is None
        # Where an answer needs a marker, the reasoning's closer is also how any turn starts.
        has_thought = tail.endswith(marks.closer) and not marks.answer_marker
        may_think = is_thinking or bool(split and known and is_fresh and not has_thought)
        marker = marks.answer_marker if is_fresh else ""
        whole = grammars.reply(answer, tools, marks if may_think else None, is_thinking, marker)
        thinking, split = marks if may_think or marker else None, True
    return ReplyRules(
        thinking,
        is_thinking,
        budget,
        tools,
        whole,
        calls=grammars.calls(tools) if tools and tools.allowed else None,
        stop=stop,
        ignore_eos=bool(options.get("ignore_eos")),
        split=split or marks.names_channels,
    )


def _has_calls(chat: Sequence[object]) -> bool:
    return any(isinstance(message, Mapping) and message.get("tool_calls") for message in chat)


def _reasoning_budget(options: Mapping[str, Any]) -> int | None:
    if (budget := options.get("max_reasoning_tokens")) is None:
        return None
    if whole_number("max_reasoning_tokens", budget) < 0:
        raise InvalidValueError(f"max_reasoning_tokens must be 0 or more, not {budget}")
    return int(budget)


def _switch(options: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if (value := options.get(name)) not in (None, True, False):
        raise InvalidTypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return default if value is None else bool(value)
