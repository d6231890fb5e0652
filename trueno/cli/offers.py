"""The models that `trueno serve` offers, each with its own options."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

from trueno.backends.selection import DeviceChain
from trueno.cli import generation, options
from trueno.core.errors import InvalidValueError, OutOfMemoryError
from trueno.core.sizes import size_text
from trueno.llm.encoder import DecoderEncoder, Encoder
from trueno.llm.files.hub import is_gguf
from trueno.llm.files.pulled import all_pulled
from trueno.llm.inspection import Report, inspect
from trueno.llm.loading import load
from trueno.llm.model import Model
from trueno.llm.sources import resolve_model
from trueno.runtime.device import Device
from trueno.runtime.executor import usable_bytes
from trueno.serve.models import Served

_LOAD_ARGUMENTS = signature(load).parameters.keys() - {"source", "device", "progress", "warm"}


@dataclass
class ModelOptions:
    """The command's flags, with one model's `--set` over them."""

    #: The arguments of `load`.
    loading: dict[str, Any]
    #: The options of `generate`.
    generating: generation.Settings
    truncate: bool

    @classmethod
    def of(cls, name: str, arguments: Namespace) -> "ModelOptions":
        flags = {key: value for key, value in vars(arguments).items() if value is not None}
        loading = {key: flags[key] for key in _LOAD_ARGUMENTS & flags.keys()}
        generating = generation.from_flags(arguments)
        truncate: object = arguments.truncate
        for assignment in (text for model, text in arguments.set if model == name):
            option, equals, value = (part.strip() for part in assignment.partition("="))
            key = option.replace("-", "_").lower()
            if not equals:
                raise InvalidValueError(f"--set {name} takes OPTION=VALUE, not {assignment!r}")
            if key in _LOAD_ARGUMENTS:
                loading[key] = options.literal(value)
            elif key == "truncate":
                truncate = options.literal(value)
            else:
                generating = generation.with_option(generating, option, value)
        if not isinstance(truncate, bool):
            raise InvalidValueError(f"truncate must be true or false, not {truncate!r}")
        generation.check(generating)
        return cls(loading, generating, truncate)


@dataclass
class FileOffer:
    """A GGUF file that is on this machine already, so that no request starts a download."""

    name: str
    file: Path
    kind: type[Model | Encoder]
    chain: DeviceChain
    arguments: Namespace

    def fits_now(self) -> bool:
        """Unloading other models goes before leaving the GPUs, which would slow this one down."""
        need, first = self._report.need, self.chain.first
        if need is None or (free := usable_bytes(first)) is None:
            return True  # Then only loading can tell.
        nbytes = need.weights + need.state
        if nbytes <= free:
            return True
        devices = [first] if self.kind is not Model else self.chain.devices()
        if nbytes > (most := _free_bytes(devices) + _held_bytes(devices)):
            raise OutOfMemoryError(f"{self.name} needs {need}, but has at most {size_text(most)}")
        fast = [device for device in devices if device is first or device.info.backend != "cpu"]
        return nbytes <= _free_bytes(fast) or not _held_bytes(fast)

    @contextmanager
    def open(self) -> Iterator[Served[Any]]:
        settings = {key: value for key, value in self._own.loading.items() if key != "quantize"}
        if self.kind is not Model and "context" in settings and self._report.blueprint:
            settings["context"] = min(settings["context"], self._report.blueprint.trained_context)
        with load(self.file, self.chain, progress=True, warm=True, **settings) as model:
            if isinstance(model, Encoder):
                yield Served(self.name, model, {"truncate": self._own.truncate})
                return
            flags = self._own.generating
            with generation.for_model(model, self.arguments, flags, warm=True) as defaults:
                yield Served(self.name, model, defaults)

    @cached_property
    def _own(self) -> ModelOptions:
        return ModelOptions.of(self.name, self.arguments)

    @cached_property
    def _report(self) -> Report:
        context = None if self.kind is not Model else self._own.loading.get("context")
        return inspect(self.file, context, self._own.loading["kv_dtype"])


def fetch_named(arguments: Namespace) -> dict[str, Path]:
    """Download and convert the models on the command line, and return their files by name."""
    sources = _by_name(arguments.models)
    known = sources or [model.name for model in all_pulled()]
    for name, _ in arguments.set:
        if name not in known:
            raise InvalidValueError(f"--set: no model is called {name!r}, only {', '.join(known)}")
        ModelOptions.of(name, arguments)  # A slip should not cost a download.
    files = {}
    for name, source in sources.items():
        quantize = ModelOptions.of(name, arguments).loading.get("quantize")
        if len(sources) > 1 and is_gguf(source):
            quantize = None  # It is meant for the others.
        files[name] = resolve_model(source, quantize, progress=True)
    return files


def named_offers(
    files: dict[str, Path], chain: DeviceChain, arguments: Namespace
) -> dict[str, FileOffer]:
    offers = {}
    for name, file in files.items():
        blueprint = inspect(file).blueprint
        kind: type[Model | Encoder] = Model
        if blueprint and blueprint.architecture.encodes:
            kind = DecoderEncoder if blueprint.is_causal else Encoder
        offers[name] = FileOffer(name, file, kind, chain, arguments)
    return offers


def pulled_offers(chain: DeviceChain, arguments: Namespace) -> dict[str, FileOffer]:
    offers = {}
    for model in all_pulled():
        kind = Encoder if model.is_encoder else Model
        offers[model.name] = FileOffer(model.name, Path(model.file), kind, chain, arguments)
    return offers


def _free_bytes(devices: Iterable[Device]) -> int:
    return sum(usable_bytes(device) or 0 for device in devices)


def _held_bytes(devices: Iterable[Device]) -> int:
    return sum(device.stats.bytes_in_use for device in devices)


def _by_name(given: list[str]) -> dict[str, str]:
    """A path is known by its last part, so that clients learn nothing of this machine."""
    sources = {}
    for text in given:
        name, equals, source = text.partition("=")
        if not equals or "://" in name or os.path.exists(text):
            path, source = Path(text).expanduser(), text
            name = Path(os.path.abspath(path)).name.removesuffix(".gguf") if path.exists() else text
        if name in sources:
            raise InvalidValueError(f"two models are called {name!r}; name one, as NAME=MODEL")
        sources[name] = source
    return sources
