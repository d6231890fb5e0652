"""OpenAI's completion requests, as the library's prompts and options."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from trueno.llm.model import Job, Model, prepare
from trueno.llm.text.dialects import reads
from trueno.llm.text.stopping import checked_stops
from trueno.serve.fields import Fields

#: `n`, times the number of prompts.
MAX_CHOICES = 128
MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 32, 256
# Far more than real text has, so that a prompt which cannot fit is refused untokenized.
_SPARE_CHARACTERS, _CHARACTERS_A_TOKEN = 65_536, 32

_ROLES = ("system", "developer", "user", "assistant", "tool")
#: Fields that the library knows by the same name, and checks.
_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "max_tokens", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("json_schema", "regex", "grammar"),
)


class Order(NamedTuple):
    #: One for each choice: the `n` of the first prompt, then those of the next.
    jobs: list[Job]
    n: int
    stream: bool
    include_usage: bool
    #: What each choice's text starts with.
    echoes: list[str]


def chat_order(model: Model, fields: Fields, defaults: Mapping[str, Any]) -> Order:
    messages = fields.need("messages", list)
    if not messages or not all(type(m) is dict and m.get("role") in _ROLES for m in messages):
        fields.refuse("messages", f"must list objects with a role of {', '.join(_ROLES)}")
    # Open models were trained on OpenAI's older name for this role.
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    options = {"max_tokens": None, "split_reasoning": True, **defaults, **_shared_options(fields)}
    if (most := fields.take("max_completion_tokens", int)) is not None:
        options["max_tokens"] = most
    top = fields.take("top_logprobs", int)
    if fields.take("logprobs", bool):
        options["logprobs"] = top or 0
    elif top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    options |= {
        "tools": fields.take("tools", list, []),
        "tool_choice": fields.take("tool_choice", object),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool),
        "continue_final_message": fields.take("continue_final_message", bool),
        "template": {**defaults.get("template", {}), **_template_variables(model, fields)},
    }
    if len(options["tools"]) > MAX_TOOLS:
        fields.refuse("tools", f"has more than the limit of {MAX_TOOLS}")
    _check_length(model, fields, "messages", [messages, options["tools"], options["template"]])
    return _order(model, fields, [messages], [""], options)


def text_order(model: Model, fields: Fields, defaults: Mapping[str, Any]) -> Order:
    prompts = fields.prompts("prompt", MAX_CHOICES)
    options = {"max_tokens": 16, **defaults, **_shared_options(fields), "template": None}
    options["logprobs"] = fields.take("logprobs", int)
    for prompt in prompts:
        _check_length(model, fields, "prompt", prompt)
    echoes = [""] * len(prompts)
    if fields.take("echo", bool):
        if options["logprobs"] is not None:
            fields.refuse("echo", "is not supported together with logprobs")
        echoes = [p if isinstance(p, str) else model.tokenizer.decode(p) for p in prompts]
    return _order(model, fields, prompts, echoes, options)


def _shared_options(fields: Fields) -> dict[str, Any]:
    options: dict[str, Any] = {name: fields.take(name, object) for name in _OPTIONS}
    options |= {"seed": fields.take("seed", int), "ignore_eos": fields.take("ignore_eos", bool)}
    if options["top_k"] == -1:  # vLLM's way to switch it off.
        options["top_k"] = 0
    stops = checked_stops(options["stop"])
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        fields.refuse("stop", f"may have {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters")
    if (schema := _response_schema(fields.inner("response_format"))) is not None:
        if options["json_schema"] is not None:
            fields.refuse("json_schema", "cannot go with response_format")
        options["json_schema"] = schema
    return {name: value for name, value in options.items() if value is not None}


def _response_schema(form: Fields) -> dict[str, Any] | None:
    schema = None
    match form.take("type", str, "text"):
        case "json_object":
            schema = form.take("schema", dict, {"type": "object"})
        case "json_schema":
            schema = form.inner("json_schema").need("schema", dict)
        case kind if kind != "text":
            form.refuse("type", "must be text, json_object or json_schema")
    form.finish()
    return schema


def _template_variables(model: Model, fields: Fields) -> dict[str, Any]:
    variables = fields.take("chat_template_kwargs", dict, {})
    if (add := fields.take("add_generation_prompt", bool)) is not None:
        variables["add_generation_prompt"] = add
    if (effort := fields.take("reasoning_effort", str)) is not None:
        source = model.tokenizer.template_source or ""
        if reads(source, "reasoning_effort"):
            variables.setdefault("reasoning_effort", effort)
        elif reads(source, "enable_thinking"):
            variables.setdefault("enable_thinking", effort != "none")
        elif effort != "none":
            fields.refuse("reasoning_effort", "is not supported by this model's chat template")
    return variables


def _check_length(model: Model, fields: Fields, name: str, prompt: object) -> None:
    length = len(prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False))
    if length > _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * model.context:
        problem = f"has {length:,} characters, but the context holds {model.context} tokens"
        fields.refuse(name, problem)


def _order(
    model: Model, fields: Fields, prompts: list[Any], echoes: list[str], options: dict[str, Any]
) -> Order:
    n = fields.count("n", 1, MAX_CHOICES // len(prompts)) or 1
    stream = fields.take("stream", bool, False)
    include_usage = fields.inner("stream_options").take("include_usage", bool, False)
    fields.finish()
    options, seed = {"temperature": 1.0} | options, options.get("seed")
    seeds = [None if seed is None else (seed + choice) % 2**64 for choice in range(n)]
    jobs = [prepare(model, prompt, options | {"seed": s}) for prompt in prompts for s in seeds]
    return Order(jobs, n, stream, include_usage, [echo for echo in echoes for _ in seeds])
