"""From a prompt and its options to token ids, and to the reader of their reply."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.llm.text import dialects
from trueno.llm.text.chat import checked
from trueno.llm.text.grammars import Grammars, answer_source
from trueno.llm.text.reader import Reader
from trueno.llm.text.replies import ReplyParser
from trueno.llm.text.stopping import checked_stops
from trueno.llm.text.tokenizer import Prompt, Tokenizer
from trueno.llm.text.tools import Tools

#: Enough tokens to hold a marker and the space after it.
_TAIL_TOKENS = 16


class Framed(NamedTuple):
    ids: list[int]
    tools: Tools | None
    is_chat: bool
    #: The part of the reply that the prompt holds already.
    begun: str | None


def frame(tokenizer: Tokenizer, prompt: Prompt, options: Mapping[str, Any]) -> Framed:
    first = prompt[0] if isinstance(prompt, Sequence) and prompt else None
    if not isinstance(prompt, str) and isinstance(first, str | list):
        raise InvalidTypeError(
            f"a prompt is one text, list of token ids or chat, not {reprlib.repr(prompt)}; to run "
            "several together, use: await asyncio.gather(*(model.generate(p) for p in prompts))"
        )
    given: Any = prompt
    source, is_chat, tools = tokenizer.template_source or "", isinstance(first, Mapping), None
    chat = {name: options[name] for name in ("template", "tools") if options.get(name)}
    if continues := _switch(options, "continue_final_message"):
        chat["continue_final_message"] = True
    choice = options.get("tool_choice") or "auto"
    if "tools" in chat or choice not in ("auto", "none"):
        parallel = _switch(options, "parallel_tool_calls", True)
        tools = Tools.of(source, chat.get("tools", []), choice, parallel)
        given = tools.fitted(source, given) if is_chat else given
        chat["tools"] = tools.offered or None
    ids = tokenizer.encode_prompt(given, **chat)
    if not ids:
        raise InvalidValueError("the prompt is empty: it needs at least one token")
    return Framed(ids, tools, is_chat, checked(given[-1:])[0]["content"] if continues else None)


def reader_for(
    tokenizer: Tokenizer, grammars: Grammars, prompt: Framed, options: Mapping[str, Any]
) -> Reader:
    stop, tools = checked_stops(options.get("stop")), prompt.tools
    answer = answer_source(options)
    known = dialects.thinking(tokenizer.template_source or "")
    marks = known or dialects.THINK_TAGS
    tail, begun = tokenizer.decode(prompt.ids[-_TAIL_TOKENS:]).rstrip(), prompt.begun or ""
    is_thinking = tail.endswith(marks.opener) or (
        begun.rfind(marks.opener) > begun.rfind(marks.closer)
    )
    split = _switch(options, "split_reasoning") or tools is not None
    thinking: dialects.Thinking | None = marks
    constraint = None
    if answer or (tools and tools.schemas and (tools.required or tools.strict)):
        # Only the answer is held to the grammar, and reasoning must be asked for or under way.
        is_fresh = prompt.is_chat and prompt.begun is None
        # Where an answer needs a marker, the reasoning's closer is also how any turn starts.
        has_thought = tail.endswith(marks.closer) and not marks.answers
        may_think = is_thinking or bool(split and known and is_fresh and not has_thought)
        marker = marks.answers[0] if marks.answers and is_fresh else ""
        constraint = grammars.constraint(
            answer, tools, marks if may_think else None, is_thinking, marker
        )
        thinking, split = marks if may_think or marker else None, True
    parser = ReplyParser(thinking, is_thinking, tools)
    ignore_eos = bool(options.get("ignore_eos"))
    return Reader(tokenizer, parser, constraint, stop=stop, ignore_eos=ignore_eos, split=split)


def _switch(options: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if (value := options.get(name)) not in (None, True, False):
        raise InvalidTypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return default if value is None else bool(value)
