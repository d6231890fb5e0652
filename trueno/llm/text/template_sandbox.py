"""Jinja's sandbox, with limits on time and memory: templates come inside downloaded files.

Jinja keeps a template away from Python's internals, but lets it loop for ever or double a string
forty times. Here each value that a template makes is charged to a budget, each step reads the
clock, and an operation that can multiply a size is priced before it runs. A template that appends
to one string or list copies it at every message, so a sum is refunded once it is dropped.
"""

import functools
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, TypeVar

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

T = TypeVar("T")

MAX_SECONDS = 3.0
_MAX_SOURCE_CHARACTERS = 200_000
_BASE_CHARACTERS = 8_000_000
# Real templates trim, split and print each part of a conversation many times.
_COPIES_OF_INPUT = 500
_WIDE_FIELD = re.compile(r"%(\([^%]*\))?[-+ #\d.]*(\*|\d{4})|:[^{}:]*(\{[^{}]*\}|\d{4})[^{}:]*\}")


class SandboxedTemplate:
    """A compiled template. Several threads may render it at once."""

    def __init__(self, source: str, filters: Mapping[str, Callable[..., Any]]) -> None:
        if len(source) > _MAX_SOURCE_CHARACTERS:
            raise SecurityError(f"it is over {_MAX_SOURCE_CHARACTERS:,} characters long")
        environment = _Environment(filters)
        with _limited(_BASE_CHARACTERS):  # Jinja evaluates constant expressions as it compiles.
            tree = _Meter().visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, object]) -> str:
        with _limited(_BASE_CHARACTERS + _COPIES_OF_INPUT * _size(variables)):
            return self._template.render(variables)


class _Budget:
    def __init__(self, characters: int) -> None:
        self.characters = characters
        self.deadline = time.thread_time() + MAX_SECONDS  # A busy machine doesn't count.


_budget: ContextVar[_Budget] = ContextVar("template budget")


@contextmanager
def _limited(characters: int) -> Iterator[None]:
    token = _budget.set(_Budget(characters))
    try:
        yield
    finally:
        _budget.reset(token)


def _require(characters: int) -> None:
    budget = _budget.get()
    if characters > budget.characters:
        raise SecurityError("it builds too much text")
    if time.thread_time() > budget.deadline:
        raise SecurityError(f"it ran for over {MAX_SECONDS:g} seconds")


def _charge(value: T) -> T:
    if isinstance(value, int) and value.bit_length() > 64:
        raise SecurityError("it builds too large a number")
    size = _size(value)
    _require(size)
    _budget.get().characters -= size
    return value


class _Refunded:
    """A value that was charged when it was made, and holds memory only while it lives."""

    _characters: int
    _payer: _Budget

    def __del__(self) -> None:
        self._payer.characters += self._characters


class _Text(_Refunded, str):
    pass


class _Items(_Refunded, list[object]):
    pass


def _charge_sum(total: Any, parts: Iterable[object]) -> Any:
    if type(total) not in (str, list):
        return _charge(total)
    size, budget = sum(map(_size, parts)), _budget.get()
    _require(size)
    held = _Text(total) if isinstance(total, str) else _Items(total)
    held._characters, held._payer = size, budget
    budget.characters -= size
    return held


def _concatenated(*parts: object) -> Any:
    _require(sum(map(_size, parts)))
    return _charge_sum("".join(map(str, parts)), parts)


def _timed(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        _require(0)
        yield item


def _size(value: object) -> int:
    """Roughly the length of `value` when printed."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    if isinstance(value, _Items):
        return value._characters
    if isinstance(value, Mapping):
        return _size(value.items())
    if isinstance(value, range):
        return 8 * len(value)
    return 8 + sum(map(_size, value)) if isinstance(value, Collection) else 8


def _price(subject: object, arguments: Sequence[object]) -> None:
    """Padding, repeating, replacing and joining cost at most the subject times an argument."""
    if arguments:
        largest = max(abs(a) if isinstance(a, int) else _size(a) for a in arguments)
        _require(_size(subject) * largest)


def _check_format(pattern: object) -> None:
    if isinstance(pattern, str | bytes) and _WIDE_FIELD.search(str(pattern)):
        raise SecurityError("it formats too wide a field")


def _listed(arguments: Iterable[Any]) -> list[Any]:
    """Generators run out, since they have no size until then."""
    return [list(a) if isinstance(a, GeneratorType) else a for a in arguments]


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja's context may come first.

    @functools.wraps(function)
    def metered(*given: Any, **options: Any) -> Any:
        arguments = _listed(given)
        if name == "format":
            _check_format(arguments[subject])
        if name not in ("default", "d"):
            _price(arguments[subject], [*arguments[subject + 1 :], *options.values()])
        return _charge(function(*arguments, **options))

    return metered


class _OpaqueNamespace(Namespace):
    """Printing it shows nothing, so what it holds needs no measuring."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so.)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        offered: dict[str, Any] = {**self.filters, **filters}
        self.filters = {name: _metered_filter(name, offered[name]) for name in offered}
        # A filter that takes the context is never evaluated early, and so never out of a loop.
        self.filters["charge"] = pass_context(lambda _, value: _charge(value))
        self.filters["concatenated"] = pass_context(lambda _, *parts: _concatenated(*parts))
        self.filters["timed"] = pass_context(lambda _, items: _timed(items))
        self.globals["namespace"] = _OpaqueNamespace
        del self.globals["lipsum"]

    def call(self, context: Context, function: Any, /, *given: Any, **options: Any) -> Any:
        subject = getattr(function, "__self__", None)
        if not isinstance(subject, str | bytes | int):
            return _charge(super().call(context, function, *given, **options))
        arguments = _listed(given)
        # Jinja passes a loop's variables along under names that start with an underscore.
        _price(subject, [*arguments, *(v for k, v in options.items() if not k.startswith("_"))])
        return _charge(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(right, int) and right > 64:
            raise SecurityError("it builds too large a number")
        if operator == "%":
            _check_format(left)
        if operator == "*":
            for subject, count in ((left, right), (right, left)):
                if isinstance(subject, Sequence):
                    _price(subject, [count])
        result = super().call_binop(context, operator, left, right)
        return _charge_sum(result, (left, right)) if operator == "+" else _charge(result)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped is not None:
            _check_format(value.__self__)
        return wrapped


class _Meter(NodeTransformer):
    """Routes the work that Jinja has no hook for through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _filtered(node.iter, "timed")
            case nodes.Concat():
                return _filtered(node.nodes[0], "concatenated", node.nodes[1:])
            case nodes.Output():
                node.nodes = [_filtered(child, "charge") for child in node.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "charge")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "charge")
        return node


def _filtered(node: nodes.Node, name: str, arguments: Sequence[nodes.Node] = ()) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)
