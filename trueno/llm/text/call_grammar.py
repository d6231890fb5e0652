"""The grammar of tool calls: their form, a known name, and arguments that `calls.py` can read."""

import json
import re
from collections.abc import Callable

from trueno.core.errors import UnsupportedError
from trueno.llm.text.call_forms import ESCAPING_QUOTES, NAME, WORD, CallForm, Tags
from trueno.llm.text.lark import Lark
from trueno.llm.text.schemas import CALL_STYLE, Parameter, json_source, limited, standing_alone
from trueno.llm.text.tools import Tool, Tools

#: Their rules form a chain, which llguidance follows by recursion.
_MOST_FIELDS_IN_ORDER = 256
_ANY_OBJECT = {"type": "object"}
# A UTF-16 surrogate is a character only as one of a pair.
_HEX = "[0-9a-fA-F]"
_UNICODE = rf"u([0-9a-cefA-CEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\([^ux]|x{_HEX}{{2}}|{_UNICODE}|{_PAIR})"
_TERMINALS = {
    "SPACE": r"/[ \n]{1,16}/",
    "WORD": r"/[a-zA-Z0-9_-]{1,40}/",
    "KEY": r"/[a-zA-Z0-9_.-]{1,64}/",
    "STRING": rf"""/"([^"\\]|{_ESCAPE})*"|'([^'\\]|{_ESCAPE})*'/""",
    "SCALAR": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?|[tT]rue|[fF]alse|null|None/",
}


def calls_rule(lark: Lark, tools: Tools) -> str:
    """All the calls of a reply, in any of the dialect's forms."""
    held = [tool.schema for tool in tools.allowed.values() if tool.is_held]
    limited(json.dumps(held, default=repr), "list of tools")
    lark.rules |= _TERMINALS
    return _either([_FormRules(lark, form).calls(tools) for form in tools.dialect.forms])


def _either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def _cannot_hold(tool: Tool, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"this model writes arguments one by one, so it cannot be held to the schema of "
        f"{tool.name}, which {cause}; leave out strict and tool_choice"
    )


class _FormRules:
    def __init__(self, lark: Lark, form: CallForm) -> None:
        self._lark, self._form = lark, form

    def calls(self, tools: Tools) -> str:
        form = self._form
        arguments = {name: self._arguments(tool) for name, tool in tools.allowed.items()}

        def call(start: Callable[[str], str]) -> str:
            starts = [f"{start(name)} {rule}" for name, rule in arguments.items()]
            return self._lark.rule(f"{_either(starts)} {self._fixed(form.closing)}")

        more = ""
        if (again := form.again) and tools.parallel:
            more = call(lambda name: self._fixed(again.replace(NAME, name))) + "*"
        return f"{call(self._start)} {more} {self._fixed(form.end)} SPACE?"

    def _start(self, name: str) -> str:
        """A reader knows a call by its opener, so the white space in that is exact."""
        return _either(
            [
                self._fixed(form.start.replace(NAME, name), len(form.opener_for(name)))
                for form in self._form.spellings
            ]
        )

    def _fixed(self, text: str, exact: int = 0) -> str:
        """A piece of the form. Its white space is free, except in the first `exact` characters."""
        pieces = re.split(rf"(\s+|{re.escape(WORD)})", text)
        symbols, at = [], 0
        for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
            if piece.isspace() and at >= exact:
                parts_words = re.fullmatch(r"[\w.-]\w", before[-1:] + after[:1])
                symbols.append("SPACE" if parts_words else "SPACE?")
            else:
                symbols.append("WORD" if piece == WORD else self._lark.literal(piece))
            at += len(piece)
        return " ".join(symbols)

    def _arguments(self, tool: Tool) -> str:
        tags = self._form.tags
        if not tags:
            schema = tool.schema if tool.is_held else _ANY_OBJECT
            return self._lark.part(json_source(schema, CALL_STYLE))
        fields = {
            key: self._lark.rule(f"{self._lark.characters(key)} {self._value(tags, tool, one)}")
            for key, one in tool.parameters.items()
        }
        first, later = self._fixed(tags.first_key), self._fixed(tags.later_key)
        if tool.is_held and fields:
            return self._fields_in_order(tags, tool, fields)
        choices = list(fields.values())
        others = tool.schema.get("additionalProperties", not fields)
        if others is True or (others and not tool.is_held):
            choices.append(f"KEY {self._loose_value(tags, Parameter.of({}, {}))}")
        if not choices:
            return ""
        field = self._lark.rule(" | ".join(choices))
        return self._lark.rule(f"({first} {field} ({later} {field})*)?")

    def _fields_in_order(self, tags: Tags, tool: Tool, fields: dict[str, str]) -> str:
        """Each field at most once, and the required ones once."""
        if len(tool.shapes) != 1 or "allOf" in tool.shapes[0]:
            raise _cannot_hold(tool, "combines several objects")
        if len(fields) > _MOST_FIELDS_IN_ORDER:
            raise _cannot_hold(tool, f"has over {_MOST_FIELDS_IN_ORDER} arguments")
        listed = tool.shapes[0].get("required")
        required = listed if isinstance(listed, list) else []
        first, later = self._fixed(tags.first_key), self._fixed(tags.later_key)
        # From the last field back: these fields at the start, and the same after another field.
        at_start = after_another = '""'
        for key in reversed(sorted(fields) if tags.sorts_keys else list(fields)):
            opening, following = (
                f"{lead} {fields[key]} {after_another}" for lead in (first, later)
            )
            if key not in required:
                opening, following = f"{opening} | {at_start}", f"{following} | {after_another}"
            at_start, after_another = self._lark.rule(opening), self._lark.rule(following)
        return at_start

    def _value(self, tags: Tags, tool: Tool, parameter: Parameter) -> str:
        """From after a key to the end of its closer."""
        if not tool.is_held:
            return self._loose_value(tags, parameter)
        choices = []
        if parameter.is_text(is_held=True):
            choices.append(self._string(tags, parameter.choices))
        if not choices or (tags.text[0] != tags.other[0] and parameter.types != {"string"}):
            schema = standing_alone(parameter.schema, tool.schema)
            values = [self._lark.part(json_source(schema, CALL_STYLE))]
            if "boolean" in parameter.types and parameter.choices is None:
                values += ['"True"', '"False"']
            if "null" in parameter.types:
                values.append('"None"')
            choices.append(self._other(tags, _either(values)))
        return _either(choices)

    def _loose_value(self, tags: Tags, parameter: Parameter) -> str:
        choices = []
        if parameter.is_text(is_held=False):
            choices.append(self._string(tags, None))
        if not choices or (tags.text[0] != tags.other[0] and parameter.types != {"string"}):
            choices.append(self._other(tags, self._any_literal(tags)))
        return _either(choices)

    def _string(self, tags: Tags, choices: list[object] | None) -> str:
        lark, (_, tag, rest) = self._lark, tags.string_end
        if tags.quote in ESCAPING_QUOTES:
            spellings = [text for one in choices or () for text in (repr(one), json.dumps(one))]
            return self._other(tags, _either([*map(lark.characters, spellings)] or ["STRING"]))
        body = lark.text_until(tag)
        if choices:
            if any(tag in str(choice) for choice in choices):
                raise UnsupportedError(f"this model cannot write an argument that holds {tag}")
            endings = [str(choice) + tags.string_end[0] for choice in choices]
            listed = _either([lark.characters(ending) or '""' for ending in endings])
            body = f"{listed} {lark.literal(tag)}"
        return f"{self._opener(tags.text[0])} {body} {self._fixed(rest)}"

    def _other(self, tags: Tags, value: str) -> str:
        return f"{self._opener(tags.other[0])} {value} {self._fixed(tags.other[1])}"

    def _opener(self, text: str) -> str:
        """The white space at its end is exact, since a string may start with more."""
        return f"{self._fixed(text.rstrip())} {self._lark.literal(text[len(text.rstrip()) :])}"

    def _any_literal(self, tags: Tags) -> str:
        """A value in JSON or Python, or with bare keys and the form's own quotes."""
        string = "STRING"
        if tags.quote and tags.quote not in ESCAPING_QUOTES:
            string += f" | {self._lark.literal(tags.quote)} {self._lark.text_until(tags.quote)}"
        self._lark.rules |= {
            "string": string,
            "pair": '(string | KEY) ":" SPACE? value',
            "list": '"[" SPACE? (value ("," SPACE? value)* SPACE?)? "]"',
            "dict": '"{" SPACE? (pair ("," SPACE? pair)* SPACE?)? "}"',
            "value": "SCALAR | string | list | dict",
        }
        return "value"
