"""Finds the kernels' source files and fills in their parameters.

The directives take Python expressions, and mean the same in every shader language:

    ${expression}
    #if ... / #elif ... / #else / #endif
    #for name in ... / #endfor
    #set NAME = ...
    #include "file" NAME=...; OTHER=...

Every file knows THREADS, LANGUAGE, and FEATURES, the optional paths that the device may take.
An included file shares its includer's names. Any other line passes through, `#pragma` too.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from trueno.runtime.driver import Builtin

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the shaders inside the package, and a checkout beside it.
_PLACES = (_PACKAGE / "shaders", _PACKAGE.parent / "shaders")
_SUFFIXES = {"wgsl": ".wgsl", "cuda": ".cu"}
_DIRECTIVE = re.compile(r'\s*#(if|elif|else|endif|for|endfor|set|include(?= "))\b\s*(.*)')
_SUBSTITUTION = re.compile(r"\$\{(.*?)\}")


@dataclass(frozen=True)
class Shader(Builtin):
    """A hand-written kernel, with a value for each of its template parameters."""

    defines: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, threads: int, **defines: Any) -> "Shader":
        return cls(name, threads, tuple(sorted(defines.items())))

    def using(self, features: frozenset[str]) -> "Shader":
        defines = {"FEATURES": features, **dict(self.defines)} if features else dict(self.defines)
        return Shader.of(self.name, self.threads, **defines)

    def source(self, language: str) -> str:
        lines: list[str] = []
        scope: dict[str, Any] = {
            "FEATURES": frozenset(),
            **dict(self.defines),
            "THREADS": self.threads,
        }
        scope |= {"LANGUAGE": language, "_emit": lines.append}
        scope["_include"] = lambda file: exec(_template(shader_folder(language) / file), scope)
        scope["_include"](self.name + _SUFFIXES[language])
        return "\n".join(lines) + "\n"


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
def _template(path: Path) -> CodeType:
    """The file as Python, line for line, so that a traceback points into the shader."""
    code, depth = [], 0
    for line in path.read_text("utf-8").splitlines():
        directive = _DIRECTIVE.fullmatch(line)
        word, rest = directive.groups() if directive else ("", "")
        depth -= word in ("elif", "else", "endif", "endfor")
        if not word:
            statement = f"_emit({_interpolation(line)})"
        elif word == "include":
            _, file, settings = rest.split('"', 2)
            statement = f"{settings.strip() or 'pass'}; _include({_interpolation(file)})"
        elif word in ("endif", "endfor"):
            statement = ""
        else:
            statement = rest if word == "set" else f"{word} {rest}:"
        code.append(" " * depth + statement)
        depth += word in ("if", "elif", "else", "for")
    return compile("\n".join(code), str(path), "exec")


def _interpolation(text: str) -> str:
    pieces = _SUBSTITUTION.split(text)
    return " + ".join(f"str({p})" if i % 2 else repr(p) for i, p in enumerate(pieces))
