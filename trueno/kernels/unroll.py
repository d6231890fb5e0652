"""`#pragma unroll` for WGSL, which has no such directive.

An array stays in registers only if every index into it is a constant, and drivers cannot be relied
on to unroll the loops that make them so. So this loop, where `const ROWS = 2u;`

    #pragma unroll
    for (var r = 0u; r < ROWS; r++) { sums[r] += x; }

becomes

    { const r = 0u; sums[r] += x; }
    { const r = 1u; sums[r] += x; }

Its bounds are expressions of constants, and its step is `++`, `+= n` or `*= n`. Its body ends on
the same line, or at a brace with the indent of the `for`. Leave it early with `return`.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

_PRAGMA = "#pragma unroll"
_CONSTANT = re.compile(r"(?P<indent> *)const (?P<name>\w+) = (?P<value>[^;]+);")
_LOOP = re.compile(
    r"(?P<indent> *)for \(var (?P<counter>\w+) = (?P<start>[^;]+); (?P=counter) < (?P<end>[^;]+); "
    r"(?P=counter)(?:\+\+| (?P<operator>[+*])= (?P<step>[^{]+))\) \{(?P<body>.*)"
)
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
_SUFFIX = re.compile(r"(?<=\d)u\b")


def unrolled(lines: Sequence[str]) -> list[str]:
    found = filter(None, map(_CONSTANT.match, lines))
    # A module's constants may follow their uses.
    return _unrolled(lines, {x["name"]: x["value"] for x in found if not x["indent"]})


def _unrolled(lines: Sequence[str], outer_constants: dict[str, str]) -> list[str]:
    result: list[str] = []
    constants, remaining = dict(outer_constants), iter(lines)
    for line in remaining:
        if constant := _CONSTANT.match(line):
            constants[constant["name"]] = constant["value"]
        if line.strip() == _PRAGMA:
            result += _copies_of_loop(remaining, constants)
        else:
            result.append(line)
    return result


def _copies_of_loop(lines: Iterator[str], constants: dict[str, str]) -> list[str]:
    """Takes a loop from the start of `lines`."""
    header = next(lines)
    loop = _LOOP.fullmatch(header)
    assert loop, f"{_PRAGMA} cannot read the line: {header}"
    indent, counter = loop["indent"], loop["counter"]
    body = [] if loop["body"] else list(takewhile(lambda line: line != indent + "}", lines))
    copies = []
    for value in _counter_values(loop, constants):
        copies.append(f"{indent}{{ const {counter} = {value}u;{loop['body']}")
        if body:
            copies += [*_unrolled(body, {**constants, counter: str(value)}), indent + "}"]
    return copies


def _counter_values(loop: re.Match[str], constants: dict[str, str]) -> Iterator[int]:
    value, end = _evaluate(loop["start"], constants), _evaluate(loop["end"], constants)
    step = _evaluate(loop["step"] or "1", constants)
    while value < end:
        yield value
        value = value * step if loop["operator"] == "*" else value + step


def _evaluate(expression: str, constants: dict[str, str]) -> int:
    """WGSL's arithmetic on unsigned constants is Python's, but for the suffix and the division."""
    python = _SUFFIX.sub("", expression).replace("/", "//")
    values = {name: _evaluate(constants[name], constants) for name in _NAME.findall(python)}
    return int(eval(python, values))
