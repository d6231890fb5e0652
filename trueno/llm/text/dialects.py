"""A model's way with tools: learned from its template, or known by a sign where that shows none."""

import functools
from dataclasses import dataclass, replace

from trueno.llm.text.call_forms import CallForm, Learner, Tags
from trueno.llm.text.chat import ChatTemplate
from trueno.llm.text.reasoning import HARMONY, THINK_TAGS, thinking_of
from trueno.llm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dialect:
    #: The usual one first.
    forms: tuple[CallForm, ...]
    #: What comes before a call that the model is made to write.
    lead: str = ""
    #: The role of a tool's result, in a template that doesn't write calls itself.
    result_role: str = "user"
    describes_tools: bool = False
    shows_calls: bool = False
    #: Whether nothing says that the model was trained on these forms.
    is_guess: bool = False


_NAMED_JSON = '{"name": "{name}", "arguments": '
_TAGGED_JSON = CallForm(
    f"<tool_call>\n{_NAMED_JSON}",
    closing="}\n</tool_call>",
    again=f"\n<tool_call>\n{_NAMED_JSON}",
    opener="<tool_call>",
)
#: Models that were not trained on tools often leave out the tags.
_GUESS = Dialect((_TAGGED_JSON, CallForm(_NAMED_JSON, "}")), is_guess=True)

#: gpt-oss names the tool before or after the channel, and its template shows only one order.
_HARMONY_STARTS = (
    f"to=functions.{{name}}{channel}{kind}<|message|>"
    for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
    for kind in (" <|constrain|> json", " json", " code", "")
)
_HARMONY = Dialect(
    tuple(CallForm(start, opener="to=functions.") for start in _HARMONY_STARTS),
    lead="<|channel|>commentary ",
)

#: Llama 3's template shows the first, and the model also writes the second.
_LLAMA_START = '{"name": "{name}", "parameters": '
_LLAMA_HABIT = CallForm('{"type": "function", "name": "{name}", "parameters": ', "}")

_GRANITE_3 = CallForm(
    f"<|tool_call|>[{_NAMED_JSON}", "}", f", {_NAMED_JSON}", "]", opener="<|tool_call|>"
)
_LFM_2 = CallForm(
    "<|tool_call_start|>[{name}(",
    closing=")",
    again=", {name}(",
    end="]<|tool_call_end|>",
    tags=Tags("", ", ", ('="', '"'), ("=", "")),
    opener="<|tool_call_start|>",
)
#: For templates that describe tools and never write a call, by a piece of their source.
_UNSHOWN = {
    "<|tool_call|>": Dialect((_GRANITE_3,)),
    "<tool_call>": Dialect((_TAGGED_JSON,)),  # SmolLM3
    "<|observation|>": Dialect((CallForm("{name}\n"),), result_role="observation"),  # GLM-4
    "List of tools: ": Dialect((_LFM_2,)),
}


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    ends = (tokenizer.token_bytes(token).decode(errors="replace") for token in tokenizer.end_ids)
    return _dialect(tokenizer.template, frozenset(filter(None, ends)))


@functools.lru_cache(maxsize=16)
def _dialect(template: ChatTemplate, end_tokens: frozenset[str]) -> Dialect:
    thinking = thinking_of(template.source) or THINK_TAGS
    learner = Learner(template, end_tokens, thinking.closer)
    describes_tools, shows_calls = learner.describes_tools, learner.shows_calls
    if thinking is HARMONY:
        dialect = _HARMONY
    elif form := learner.form():
        dialect = Dialect((form, _LLAMA_HABIT) if form.start == _LLAMA_START else (form,))
    elif describes_tools and not shows_calls:
        dialect = next((one for sign, one in _UNSHOWN.items() if sign in template.source), _GUESS)
    else:
        dialect = _GUESS
    return replace(dialect, describes_tools=describes_tools, shows_calls=shows_calls)
