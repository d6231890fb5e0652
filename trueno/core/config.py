"""Which device to open and how to run on it, from arguments, variables and a TOML file."""

import os
import reprlib
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.files import file_errors
from trueno.core.sizes import parse_size

BACKENDS = ("auto", "wgpu", "cuda", "cpu")
ACTIVATIONS = ("int8", "f32")

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")
#: Variables that are no settings of a device.
_OTHER_VARIABLES = ("config", "cache", "api_key")
_LEAST_MEMORY_LIMIT = 1024
# tomllib takes quadratic time and memory on a long dotted key, so both are bounded.
_MAX_FILE_BYTES = 16 * 1024
_MAX_LINE_DOTS = 256


@dataclass(frozen=True)
class Config:
    """Settings for `open_device`. Letter case and surrounding spaces in a value don't matter.

    A `Config` remembers which fields it was given. Only those beat the environment.
    """

    backend: str = "auto"
    """`auto`, `wgpu`, `cuda` or `cpu`. A named backend never falls back."""
    adapter: int | str | None = None
    """An index, or part of a name in any letter case."""
    require_gpu: bool = False
    """Refuse software adapters and NumPy."""
    activations: str = "int8"
    """How activations meet quantized weights: `int8` dot products, or exact `f32`."""
    fuse: bool = True
    """Merge nodes into fewer launches."""
    graph_replay: bool = True
    """On CUDA, capture once and then launch one graph per run."""
    fp8: bool = False
    """On CUDA from sm_89, multiply five rows or more in FP8, through cuBLASLt."""
    memory_limit: int | None = None
    """The most memory that trueno may hold on the device: bytes, or a size such as `"6 GiB"`."""
    tf32: bool = False
    """On CUDA from sm_80, round the operands of float products to TF32, for tensor cores."""

    def __init__(
        self,
        backend: str | None = None,
        adapter: int | str | None = None,
        require_gpu: bool | str | None = None,
        activations: str | None = None,
        fuse: bool | str | None = None,
        graph_replay: bool | str | None = None,
        fp8: bool | str | None = None,
        memory_limit: int | str | None = None,
        tf32: bool | str | None = None,
        **unknown: object,
    ) -> None:
        given = _parse(
            dict(
                backend=backend,
                adapter=adapter,
                require_gpu=require_gpu,
                activations=activations,
                fuse=fuse,
                graph_replay=graph_replay,
                fp8=fp8,
                tf32=tf32,
                memory_limit=memory_limit,
                **unknown,
            )
        )
        vars(self).update(given)  # A field that was not given reads the class's default.

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file of `key = value` lines."""
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise InvalidTypeError(f"a configuration file needs a path, not {reprlib.repr(path)}")
        with file_errors("read", path), open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        try:
            return cls(**_parse(_read_toml(content)))
        except InvalidValueError as error:
            raise InvalidValueError(f"{path}: {error}") from None


def resolve_config(config: Config | str | None = None, **overrides: object) -> Config:
    """Merge arguments, `TRUENO_*` variables and the file `TRUENO_CONFIG`; the earlier wins.

    A string names the backend. An override of `None` counts as not given.
    """
    if config is None or isinstance(config, str):
        config = Config(config)
    if not isinstance(config, Config):
        raise InvalidTypeError(
            f"config must be a Config or a backend's name, not {reprlib.repr(config)}"
        )
    path = os.environ.get("TRUENO_CONFIG", "").strip()
    from_file = vars(Config.from_file(path)) if path else {}
    settings = from_file | _from_environment() | vars(config) | _parse(overrides)
    return Config(**settings)


def _from_environment() -> dict[str, Any]:
    """The settings that variables give. An empty variable counts as unset."""
    settings = {}
    for variable, value in os.environ.items():
        key = variable.removeprefix("TRUENO_").lower()
        if not variable.startswith("TRUENO_") or key.startswith("test_") or not value.strip():
            continue
        if key in _PARSERS:
            settings[key] = _PARSERS[key](variable, value)
        elif key not in _OTHER_VARIABLES:
            valid = ", ".join(f"TRUENO_{name.upper()}" for name in (*_PARSERS, *_OTHER_VARIABLES))
            raise InvalidValueError(f"unknown variable {variable!r}; the valid ones are {valid}")
    return settings


def _read_toml(content: bytes) -> dict[str, Any]:
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidValueError(f"over {_MAX_FILE_BYTES} bytes, too large for a configuration")
    # Windows PowerShell's `>` writes UTF-16, and Notepad may put a BOM before UTF-8.
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = content.decode(encoding, errors="replace").splitlines()
    if any(line.count(".") > _MAX_LINE_DOTS for line in lines):
        raise InvalidValueError("nested too deeply for a configuration")
    try:
        return tomllib.loads("\n".join(lines))
    except RecursionError:
        raise InvalidValueError("nested too deeply for a configuration") from None
    except ValueError as error:
        raise InvalidValueError(f'not valid TOML: {error}; write backend = "wgpu"') from None


def _parse(settings: Mapping[str, object]) -> dict[str, Any]:
    """The settings that were given, under clean keys and with clean values."""
    parsed = {}
    for typed, value in settings.items():
        key = typed.strip().lower().replace("-", "_")
        if key not in _PARSERS:
            raise InvalidValueError(
                f"unknown setting {reprlib.repr(typed)}; the valid ones are {', '.join(_PARSERS)}"
            )
        if value is None:
            continue
        if key in parsed:
            raise InvalidValueError(f"{key} is set twice")
        parsed[key] = _PARSERS[key](key, value)
    return parsed


def _invalid(name: str, value: object, expected: str) -> InvalidValueError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        shown = "a huge number"
    return InvalidValueError(f"{name} must be {expected}, not {shown}")


def _choice(choices: tuple[str, ...], name: str, value: object) -> str:
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    raise _invalid(name, value, f"one of {', '.join(choices)}")


def _switch(name: str, value: object) -> bool:
    if isinstance(value, str):
        if (word := value.strip().lower()) in _TRUE_WORDS + _FALSE_WORDS:
            return word in _TRUE_WORDS
    elif isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise _invalid(name, value, f"{'/'.join(_TRUE_WORDS)} or {'/'.join(_FALSE_WORDS)}")


def _adapter(name: str, value: object) -> int | str | None:
    """Digits are an index up to two of them, and part of a name ("4090") beyond."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= value < 10**6:
        value = str(value)
    if not isinstance(value, str) or not value.strip().isprintable() or value.strip()[:1] == "-":
        raise _invalid(name, value, "an index from 0, or part of an adapter's name")
    text = value.strip()
    return int(text) if text.isdecimal() and len(text) < 3 else text or None


def _size(name: str, value: object) -> int:
    nbytes = parse_size(value) if isinstance(value, str) else value
    if isinstance(nbytes, bool) or not isinstance(nbytes, int | float | np.integer):
        nbytes = 0
    # Nothing runs in less, so a smaller number has lost its unit.
    if not _LEAST_MEMORY_LIMIT <= nbytes < 2**63:
        raise _invalid(name, value, 'a size such as "6 GiB", or a number of bytes from 1,024')
    return int(nbytes)


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "backend": partial(_choice, BACKENDS),
    "adapter": _adapter,
    "require_gpu": _switch,
    "activations": partial(_choice, ACTIVATIONS),
    "fuse": _switch,
    "graph_replay": _switch,
    "fp8": _switch,
    "tf32": _switch,
    "memory_limit": _size,
}
