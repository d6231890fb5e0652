"""JSON schemas: made fit for llguidance, and read for what one argument of a tool may be."""

import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from trueno.core.errors import InvalidTypeError, InvalidValueError

Schema: TypeAlias = Mapping[str, Any]
#: A grammar as llguidance takes it: {"json_schema": ...} or {"lark_grammar": ...}.
Source: TypeAlias = dict[str, Any]

MAX_CHARACTERS = 200_000

_STYLE = {
    # With free whitespace, a small model writes it for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Many models spell "ü" as an escape, and without this are forced to finish it as another.
    "json_allow_general_unicode_escapes": True,
}
#: The separators are patterns. Some templates write calls with no spaces.
CALL_STYLE = _STYLE | {"item_separator": ", ?", "key_separator": ": ?"}

#: An exclusive bound moves inwards by a unit in this significant digit.
_BOUND_DIGITS = 10
_MOST_BRANCHES = 2000
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "not", "allOf"}
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}


def limited(text: str, kind: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InvalidValueError(
            f"the {kind} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    return text


def json_source(schema: Any, style: Mapping[str, object] = _STYLE) -> Source:
    if hasattr(schema, "model_json_schema"):  # A Pydantic model.
        schema = schema.model_json_schema()
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        schema = json.loads(text)
        if '"allOf"' not in text and '"oneOf"' not in text:  # These weigh one part against another.
            _close_objects(schema)
        for part in _all_parts(schema):
            _include_bounds(part)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidValueError(f"the JSON schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidTypeError(f"a JSON schema must be a dict, not {reprlib.repr(schema)}")
    limited(text, "JSON schema")
    return {"json_schema": {"x-guidance": style} | schema}


def _inner_parts(schema: dict[str, Any]) -> Iterator[object]:
    for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
        inner = schema.get(key)
        yield from inner if isinstance(inner, list) else [inner]
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        if isinstance(named := schema.get(key), dict):
            yield from named.values()


def _all_parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for inner in _inner_parts(schema):
            yield from _all_parts(inner)


def _close_objects(schema: object) -> None:
    """Forbid unlisted keys where a schema is silent on them: models invent them without end."""
    if not isinstance(schema, dict):
        return
    if (listed := schema.get("properties")) and isinstance(listed, dict):
        if schema.keys() & {"anyOf", "$ref", "minProperties"}:
            return
        required = schema.get("required", [])
        if isinstance(required, list) and all(str(key) in listed for key in required):
            schema.setdefault("additionalProperties", False)
    for inner in _inner_parts(schema):
        _close_objects(inner)


def _include_bounds(schema: dict[str, Any]) -> None:
    """Replace exclusive bounds by inclusive ones, just inside them.

    llguidance lets a whole number through that is itself the bound, and a reader's float would
    round 0.50000000000000000001 to the bound.
    """
    names = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
    bounds = {name: schema[name] for name in names if type(schema.get(name)) in (int, float)}
    if schema.get("type") == "integer":
        return
    for name, inclusive, inwards, tighter in (
        ("exclusiveMinimum", "minimum", 1, max),
        ("exclusiveMaximum", "maximum", -1, min),
    ):
        if (bound := bounds.get(name)) is None:
            continue
        widths = [abs(other - bound) for other in bounds.values() if other != bound]
        scale = min([abs(bound) or 1, *widths])
        digits = _BOUND_DIGITS - math.floor(math.log10(scale))
        moved = round(bound + inwards * 10.0**-digits, digits)
        if (moved - bound) * inwards <= 0:
            moved = math.nextafter(bound, inwards * math.inf)
        del schema[name]
        schema[inclusive] = tighter(moved, bounds.get(inclusive, moved))


def branches(schema: object, root: Schema) -> list[Schema]:
    """What a value may be instead of `schema`, with references and unions opened."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    while waiting:
        if len(found) + len(waiting) > _MOST_BRANCHES:
            raise InvalidValueError(f"a schema offers over {_MOST_BRANCHES:,} choices for a value")
        match waiting.pop():
            case {"$ref": str(pointer), **others}:
                if pointer not in followed:
                    followed.add(pointer)
                    waiting.append(dict[Any, Any](_pointed_at(pointer, root)) | others)
            case {"anyOf": list(choices), **others} | {"oneOf": list(choices), **others}:
                waiting += [{**one, **others} for one in reversed(choices) if isinstance(one, dict)]
            case {"allOf": [dict(only)], **others}:
                waiting.append({**only, **others})
            case {**plain}:
                found.append({str(key): value for key, value in plain.items()})
    return found


def _pointed_at(pointer: str, root: Schema) -> Schema:
    place: object = root
    for step in pointer.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        place = place.get(step) if isinstance(place, Mapping) else None
    return place if isinstance(place, Mapping) else {}


def standing_alone(schema: object, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead to the same places."""
    if not isinstance(schema, Mapping):
        return {"allOf": [schema]}
    if '"$ref"' not in json.dumps(schema):
        return schema
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


@dataclass(frozen=True)
class Parameter:
    """What matters about an argument in a form that writes the string "1" like the number 1."""

    schema: object
    #: JSON's names for its types. None of them if the schema is silent.
    types: frozenset[str]
    #: All of its values, if the schema lists them.
    choices: list[object] | None
    takes_any_string: bool

    @classmethod
    def of(cls, schema: object, root: Schema) -> Self:
        options = branches(schema, root)
        listed = [_listed_values(option) for option in options]
        choices = [value for values in listed for value in values or ()]
        is_limited = any(option.keys() & _STRING_LIMITS for option in options)
        takes_any_string = any(
            "string" in _types(option) and values is None and not option.keys() & _STRING_LIMITS
            for option, values in zip(options, listed, strict=True)
        )
        return cls(
            schema,
            frozenset(name for option in options for name in _types(option)),
            choices if choices and all(listed) and not is_limited else None,
            takes_any_string,
        )

    def is_text(self, is_held: bool) -> bool:
        """Whether it is written bare. Only in quotes can llguidance hold a string to a pattern."""
        if not is_held:
            return "string" in self.types or not self.types
        return self.takes_any_string or (self.choices is not None and self.types == {"string"})


def _listed_values(schema: Schema) -> list[object] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _types(schema: Schema) -> list[str]:
    if values := _listed_values(schema):
        return [_TYPE_NAMES.get(type(value), "number") for value in values]
    match schema:
        case {"type": str(name), "nullable": True}:
            return [name, "null"]
        case {"type": str(name)}:
            return [name]
        case {"type": list(names)}:
            return [*map(str, names)]
        case {"allOf": list(parts)}:
            return [name for part in parts if isinstance(part, dict) for name in _types(part)]
    return ["string"] if schema.keys() & {"pattern", "minLength", "maxLength"} else []
