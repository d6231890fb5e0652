"""The fields that the protocols share, as options of `generate`."""

import json
from collections.abc import Mapping
from typing import Any

from trueno.llm.model import Model
from trueno.llm.text.lengths import TooLongError
from trueno.llm.text.messages import picture_parts
from trueno.llm.text.reasoning import effort_variables
from trueno.llm.text.stopping import checked_stops
from trueno.serve.fields import Fields, Json
from trueno.serve.models import Served

MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 32, 256
# Far more than real text has, so that a prompt which cannot fit is refused unread.
_SPARE_CHARACTERS, _CHARACTERS_A_TOKEN = 65_536, 32

#: Options that the library checks, each with the fields that set it. The last one given counts.
_FIELDS = {
    **{name: (name,) for name in ("temperature", "top_p", "top_k", "min_p", "logit_bias")},
    **{name: (name,) for name in ("presence_penalty", "frequency_penalty")},
    **{name: (name,) for name in ("json_schema", "regex", "grammar")},
    "repetition_penalty": ("repeat_penalty", "repetition_penalty"),
    "stop": ("stop", "stop_sequences"),
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    "max_reasoning_tokens": (
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
        "max_reasoning_tokens",
    ),
}
#: How llama.cpp's and vLLM's clients switch an option off, with the library's value for that.
_SWITCHED_OFF = {"max_tokens": None, "max_reasoning_tokens": None, "top_k": 0}
#: To llama.cpp, both ask for a new seed.
_NO_SEEDS = (None, -1, 2**32 - 1)


def sampling_options(fields: Fields, defaults: Mapping[str, Any]) -> Json:
    options = {"temperature": 1.0, **defaults}
    for option, names in _FIELDS.items():
        for name in names:
            if (value := fields.take(name, object)) is not None:
                options[option] = _SWITCHED_OFF.get(option, value) if value == -1 else value
    if (seed := fields.take("seed", int)) not in _NO_SEEDS and seed is not None:
        options["seed"] = seed % 2**64
    if (ignore_eos := fields.take("ignore_eos", bool)) is not None:
        options["ignore_eos"] = ignore_eos
    stops = checked_stops(options.get("stop"))
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        fields.refuse("stop", f"may have {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters")
    return options


def chat_options(
    served: Served[Model],
    fields: Fields,
    messages: list[Json],
    tools: list[Any],
    effort: str | None,
) -> Json:
    """`tools` are in the form of chat completions, and `effort` is one of OpenAI's words."""
    if len(tools) > MAX_TOOLS:
        fields.refuse("tools", f"has more than the limit of {MAX_TOOLS}")
    options = sampling_options(
        fields, {"max_tokens": None, "split_reasoning": True, **served.defaults}
    )
    source = served.model.tokenizer.template_source or ""
    variables = {
        **served.defaults.get("template", {}),
        **(effort_variables(source, effort) if effort else {}),
        **fields.take("chat_template_kwargs", dict, {}),
    }
    pictures = sum(len(json.dumps(part, ensure_ascii=False)) for part in picture_parts(messages))
    check_length(served.model, "messages", [messages, tools, variables], uncounted=pictures)
    return options | {"tools": tools, "template": variables}


def hold_to_format(options: Json, form: Fields, schema_in: str | None = None) -> None:
    """Add the schema that `form` has, in a field of its own if `schema_in` names one."""
    schema = None
    match form.take("type", str, "text"):
        case "json_object":
            schema = form.take("schema", dict, {"type": "object"})
        case "json_schema":
            schema = (form.inner(schema_in) if schema_in else form).need("schema", dict)
        case kind if kind != "text":
            form.refuse("type", "must be text, json_object or json_schema")
    form.finish("name", "description", "strict")
    if schema is not None:
        if "json_schema" in options:
            form.refuse("type", "cannot go with json_schema")
        options["json_schema"] = schema


def function_tool(name: str, tool: Fields, parameters: object) -> Json:
    """A tool in the form of chat completions, which is the one that templates know."""
    function = {
        "name": name,
        "description": tool.take("description", str),
        "parameters": parameters,
        "strict": tool.take("strict", bool) or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def function_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def system_for_developer(role: object) -> object:
    """Open models were trained on OpenAI's older name for this role."""
    return "system" if role == "developer" else role


def check_length(model: Model, name: str, prompt: object, uncounted: int = 0) -> None:
    length = len(prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False))
    if length - uncounted > _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * model.context:
        raise TooLongError(name, f"{length:,} characters", model.context, "shorten it")
