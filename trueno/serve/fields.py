"""A request's JSON: its limits, and its fields, each of which is either used or refused."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar, overload

from trueno.serve.errors import Refusal

T = TypeVar("T")
Json = dict[str, Any]

MAX_BODY_BYTES = 32 * 2**20
#: Of a body without its pictures.
MAX_TEXT_BYTES = 8 * 2**20
_PICTURE = re.compile(rb'(;base64,|"data": ?")[\w+/=\\-]+')
MAX_NESTING = 64

#: Labels and hints, which a result does not depend on.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("cache_prompt", "id_slot", "timings_per_token", "keep_alive"),
}
#: What isn't supported, with the value that asks for nothing.
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "min_tokens": 0,
    "skip_special_tokens": True,
    "echo": False,
    "background": False,
    "top_logprobs": 0,
    "typical_p": 1,
    "mirostat": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "n_probs": 0,
}
_NOUNS = {str: "a string", int: "an integer", bool: "true or false", list: "a list"}


class Fields:
    """A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if len(body) > MAX_TEXT_BYTES and len(_PICTURE.sub(b"", body)) > MAX_TEXT_BYTES:
            limit = f"the limit of {MAX_TEXT_BYTES:,} bytes"
            raise Refusal(413, f"the body is over {limit}, not counting any pictures")
        too_deep = Refusal(400, f"the body is nested more than {MAX_NESTING} levels deep")
        try:
            value = json.loads(body, parse_constant=_refuse_constant)
        except ValueError as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        except RecursionError:
            raise too_deep from None
        if not isinstance(value, dict):
            raise Refusal(400, "the body must be a JSON object")
        level: list[Any] = [value]
        for _ in range(MAX_NESTING):
            items = (i for one in level for i in (one.values() if type(one) is dict else one))
            if not (level := [item for item in items if type(item) in (dict, list)]):
                return cls(value)
        raise too_deep

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type[T], default: T | None = None) -> T | None:
        if name not in self._values:
            return default
        value: T = self._values.pop(name)
        if kind is not object and type(value) is not kind:
            noun = _NOUNS.get(kind, "an object")
            self.refuse(name, f"must be {noun}, not {reprlib.repr(value)}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            self.refuse(name, "is missing")
        return value

    def count(self, name: str, lowest: int, highest: int) -> int | None:
        value = self.take(name, int)
        if value is not None and not lowest <= value <= highest:
            self.refuse(name, f"must be from {lowest} to {highest:,}, not {reprlib.repr(value)}")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), f"{self._prefix}{name}.")

    def objects(self, name: str, from_text: Callable[[str], Json] | None = None) -> list["Fields"]:
        """A list of objects. With `from_text`, a string stands for a list of one."""
        given: Any = self.take(name, object, [])
        if from_text and isinstance(given, str):
            given = [from_text(given)]
        if type(given) is not list or not all(type(item) is dict for item in given):
            self.refuse(name, f"must list objects, not {reprlib.repr(given)}")
        return [Fields(item, f"{self._prefix}{name}.{at}.") for at, item in enumerate(given)]

    def peek(self, *names: str) -> Json:
        """Those of these fields that are there, which stay to be taken."""
        return {name: self._values[name] for name in names if name in self._values}

    def prompts(self, name: str, most: int) -> list[Any]:
        """A text or a list of token ids, or several of either."""
        given: Any = self.need(name, object)
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_several else [given]
        if len(prompts) > most:
            self.refuse(name, f"has {len(prompts):,} items, and the limit is {most:,}")
        for prompt in prompts:
            is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
            if not (prompt and (is_ids or isinstance(prompt, str))):
                self.refuse(name, "must be text or token ids, or a list of those, and none empty")
        return prompts

    def finish(self, *ignored: str) -> None:
        """Refuse whatever was not taken."""
        for name, value in self._values.items():
            if name not in _LABELS and name not in ignored and value != _NEUTRAL.get(name):
                self.refuse(name[:80], "is not supported")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise Refusal(400, f"{self._prefix}{name} {problem}", self._prefix + name)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")
