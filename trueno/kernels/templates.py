"""Finds the kernels' source files and fills in their parameters.

The directives take Python expressions, and mean the same in every shader language:

    ${expression}                         inserts a value
    #if ... / #elif ... / #else / #endif  chooses lines
    #for name in ... / #endfor            repeats lines
    #set NAME = ...                       names a value, for the rest of this file
    #include "file" A, B=...              inserts a file, and passes it arguments
    #takes A, B=...                       the arguments of an included file
    #from module import name              as in Python

Any other line passes through. Every file knows the defines of its `Shader`, and THREADS and
FEATURES, the optional paths that the device may take.

No kernel lists its scalars: they are declared from its launch. In WGSL they are the fields of
`params`. In CUDA, `${parameters()}` gives them as arguments, after the buffers that `#buffer`
lines have declared, as in `#buffer const float4* x`.
"""

import ast
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from trueno.kernels.unroll import unrolled
from trueno.runtime.driver import Builtin

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the shaders inside the package, and a checkout beside it.
_PLACES = (_PACKAGE / "shaders", _PACKAGE.parent / "shaders")
_SUFFIXES = {"wgsl": ".wgsl", "cuda": ".cu"}
_DIRECTIVE = re.compile(
    r'\s*#(if|elif|else|endif|for|endfor|set|takes|from|buffer|include(?= "))\b\s*(.*)'
)
# An expression may have braces of its own, as an f-string does.
_SUBSTITUTION = re.compile(r"\$\{((?:[^{}]|\{[^{}]*\})*)\}")
_CUDA_SCALARS = {"u32": "u32", "f32": "float"}


@dataclass(frozen=True)
class Shader(Builtin):
    """A hand-written kernel, with a value for each of its template parameters."""

    defines: tuple[tuple[str, Any], ...]
    #: The name of each scalar of its launch, and "u32" or "f32".
    scalars: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, name: str, threads: int, **defines: Any) -> "Shader":
        return cls(name, threads, tuple(sorted(defines.items())))

    def for_launch(self, features: frozenset[str], params: Mapping[str, int | float]) -> "Shader":
        defines = {"FEATURES": features, **dict(self.defines)}
        scalars = [(name, "f32" if isinstance(x, float) else "u32") for name, x in params.items()]
        return replace(self, defines=tuple(sorted(defines.items())), scalars=tuple(sorted(scalars)))

    def source(self, language: str) -> str:
        expansion = _Expansion(self, shader_folder(language))
        expansion.include(self.name + _SUFFIXES[language])
        lines = unrolled(expansion.lines) if language == "wgsl" else expansion.lines
        return "\n".join(lines) + "\n"


class _Expansion:
    """The text of one shader, as its files write it."""

    def __init__(self, shader: Shader, folder: Path) -> None:
        self.lines: list[str] = []
        self._shader, self._folder = shader, folder
        self._buffers: list[str] = []
        self._names: dict[str, Any] = {
            "FEATURES": frozenset(),
            **dict(shader.defines),
            "THREADS": shader.threads,
            "SCALARS": shader.scalars,
            "parameters": self._cuda_parameters,
            "_emit": self.lines.append,
            "_declare_buffer": self._buffers.append,
            "_include": self.include,
        }

    def include(self, file: str, /, *arguments: object, **named: object) -> None:
        exec(_compiled(self._folder / file), self._names)
        self._names.pop("template")(*arguments, **named)

    def _cuda_parameters(self) -> str:
        # No two buffers that a kernel writes or reads overlap, unless it only reads both.
        pointers = [buffer.replace("* ", "* __restrict__ ") for buffer in self._buffers]
        scalars = [f"{_CUDA_SCALARS[kind]} {name}" for name, kind in self._shader.scalars]
        return ", ".join(pointers + scalars)


def shader_folder(language: str) -> Path:
    return next((place for place in _PLACES if place.is_dir()), _PLACES[0]) / language


@cache
def kernel_version(language: str) -> str:
    """A digest that changes whenever a kernel does."""
    digest = hashlib.sha256()
    for path in sorted(shader_folder(language).rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _compiled(path: Path) -> CodeType:
    """Code that defines the file as a Python function, `template`.

    It has a statement for each line of the file, so that a traceback points into the shader.
    """
    takes, body, depth = "", [], 1
    for line in path.read_text("utf-8").splitlines():
        directive = _DIRECTIVE.fullmatch(line)
        word, rest = directive.groups() if directive else ("", line)
        if word == "takes":
            takes = rest
        if word in ("elif", "else", "endif", "endfor"):
            depth -= 1
        body.append(" " * depth + _statement(word, rest))
        if word in ("if", "elif", "else", "for"):
            depth += 1
    module = ast.parse("\n".join([f"def template({takes}):", *body]), str(path))
    function = module.body[0]
    assert isinstance(function, ast.FunctionDef)
    for statement in function.body:
        ast.increment_lineno(statement, -1)
    return compile(module, str(path), "exec")


def _statement(directive: str, rest: str) -> str:
    match directive:
        case "":
            return f"_emit({_interpolation(rest)})"
        case "buffer":
            return f"_declare_buffer({_interpolation(rest)})"
        case "include":
            _, file, arguments = rest.split('"', 2)
            return f"_include({_interpolation(file)}, {arguments})"
        case "set":
            return rest
        case "from":
            return f"from {rest}"
        case "takes" | "endif" | "endfor":
            return ""
    return f"{directive} {rest}:"


def _interpolation(text: str) -> str:
    """A Python expression for `text` with its substitutions made."""
    pieces = _SUBSTITUTION.split(text)
    return " + ".join(f"str({p})" if i % 2 else repr(p) for i, p in enumerate(pieces))
