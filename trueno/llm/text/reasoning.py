"""How a model marks its reasoning, and how its template is told how much of it to do."""

import re
import reprlib
from dataclasses import dataclass

from trueno.core.errors import InvalidValueError


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    #: Whether the marks hold a channel's name in plain text, which must not reach an answer.
    names_channels: bool = False
    #: What comes before an answer.
    answer_marker: str = ""


#: What most models use, also those whose template doesn't say so.
THINK_TAGS = Thinking("<think>", "</think>")
#: gpt-oss writes a series of messages. Each has a header, which names its channel.
HARMONY = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    names_channels=True,
    answer_marker="<|channel|>final<|message|>",
)
#: By a piece of the template's source.
_MARKS = {
    "<|channel|>analysis": HARMONY,
    "<|channel>": Thinking("<|channel>thought", "<channel|>", names_channels=True),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "<think>": THINK_TAGS,
}

#: OpenAI's words, from the least to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_TAG = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_STRING = re.compile(r"'(\\.|[^'\\])*'" r'|"(\\.|[^"\\])*"')


def thinking_of(template: str) -> Thinking | None:
    if known := next((marks for sign, marks in _MARKS.items() if sign in template), None):
        return known
    tag = re.search(r"</([\w:|]*think)>", template)
    return Thinking(f"<{tag[1]}>", tag[0]) if tag else None


def effort_variables(template: str, effort: str) -> dict[str, object]:
    """The variables that come nearest to `effort`. None do for a model that never reasons."""
    if effort not in EFFORTS:
        raise InvalidValueError(
            f"the reasoning effort must be one of {', '.join(EFFORTS)}, not {reprlib.repr(effort)}"
        )
    variables: dict[str, object] = {}
    if switch := next((name for name in _SWITCHES if _reads(template, name)), None):
        variables[switch] = effort != "none"
    if _reads(template, "reasoning_effort"):
        levels, wanted = _levels(template), EFFORTS.index(effort)
        variables["reasoning_effort"] = levels[min(levels, key=lambda at: (abs(at - wanted), -at))]
    return variables


def _levels(template: str) -> dict[int, str]:
    """The template's words for efforts, by their place in `EFFORTS`."""
    lines = "\n".join(line for line in template.splitlines() if "effort" in line)
    places = {word: at for at, word in enumerate(EFFORTS)} | {"no_think": 0}
    named = {at: word for word, at in places.items() if re.search(f"['\"]{word}['\"]", lines)}
    if "low" in named.values() and "high" in named.values():  # Then it lists all that it takes.
        return named
    return {places[word]: word for word in ("low", "medium", "high")} | named


def _reads(template: str, variable: str) -> bool:
    """Whether a Jinja tag asks if `variable` is defined, or uses it and never sets it."""
    tags = " ".join(_STRING.sub("", tag) for tag in _TAG.findall(template))
    name = rf"(?<![\w.]){variable}\b"
    if re.search(rf"{name}\s*(is (not )?(un)?defined|\|\s*default)", tags):
        return True
    return bool(re.search(name, tags)) and not re.search(rf"set {variable}\s*=", tags)
