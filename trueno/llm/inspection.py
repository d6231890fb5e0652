"""Tells whether a model will run and what it needs, from its settings or its header alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from trueno.backends.selection import DeviceChain
from trueno.core.errors import InvalidValueError, MissingFileError
from trueno.graph.cache import ROPE_POSITIONS
from trueno.llm.convert.mixes import choose_formats, file_type
from trueno.llm.convert.weights import read_recipe
from trueno.llm.engine.sizes import least_budget
from trueno.llm.files.checkpoint import read_tensors
from trueno.llm.files.companions import check_is_model
from trueno.llm.files.gguf_file import split_names
from trueno.llm.files.gguf_header import Header, check_formats, parse_header
from trueno.llm.files.hub import Repository, Source, hub_name, is_gguf, local_path
from trueno.llm.files.reading import Refusals, map_file
from trueno.llm.models.memory import Need
from trueno.llm.models.network import Blueprint, vocab_size_of
from trueno.llm.placement.layout import Placer
from trueno.llm.placement.parts import Parts
from trueno.llm.text.tokenizer import Tokenizer
from trueno.quant.host import Shape


@dataclass
class Report:
    """A model runs if it has no `problems`. The rest is filled in as far as they allow."""

    problems: list[str] = field(default_factory=list)
    blueprint: Blueprint | None = None
    parameters: int = 0
    formats: Sequence[str] = ()
    need: Need | None = None
    #: Of a model that generates text: what `load` would place it on some devices with.
    placer: Callable[[DeviceChain], Placer] | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Go on after a complaint about the model, to find the others too."""
        try:
            yield
        except (InvalidValueError, MissingFileError) as error:
            self.problems += error.args if isinstance(error, Refusals) else [str(error)]


@dataclass(frozen=True)
class _Contents:
    metadata: Mapping[str, Any]
    shapes: Mapping[str, Shape]
    formats: Mapping[str, str]


def inspect(
    source: Source, context: int | None = None, kv_dtype: str = "f16", quantize: str | None = None
) -> Report:
    """The arguments are those of `load`. No weights are read from the hub."""
    if context is not None and not 1 <= context <= ROPE_POSITIONS:
        raise InvalidValueError(f"context must be 1 to {ROPE_POSITIONS:,}, not {context}")
    kind, path, report = file_type(quantize), local_path(source), Report()
    name, _, tag = hub_name(source).partition(":")
    if is_gguf(source) and quantize is not None:
        raise InvalidValueError(
            f"quantize={quantize!r} applies to safetensors models, but {source} is a GGUF file"
        )
    place = path or Repository.find(name)
    with report.noting():
        if is_gguf(source):
            headers = _local_headers(place) if isinstance(place, Path) else place.gguf_headers(tag)
            contents = _gguf_contents(headers, report)
        else:
            folder = place if isinstance(place, Path) else place.fetch_settings()
            contents = _converted_contents(folder, kind, has_weights=folder is place)
        _examine(contents, context, kv_dtype, report)
    return report


def _local_headers(path: Path) -> list[Header]:
    return [parse_header(map_file(path.with_name(name))) for name in split_names(path.name)]


def _gguf_contents(headers: list[Header], report: Report) -> _Contents:
    records = [record for header in headers for record in header.tensors]
    with report.noting():
        check_formats(records)
    shapes = {record.name: record.shape for record in records}
    return _Contents(headers[0].metadata, shapes, {record.name: record.dtype for record in records})


def _converted_contents(folder: Path, kind: str, has_weights: bool) -> _Contents:
    recipe = read_recipe(folder)
    shapes, stored = recipe.shapes, recipe.packed
    if has_weights:
        tensors = recipe.arrange(read_tensors(folder))
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        stored = {name: tensor.dtype for name, tensor in tensors.items()}
    metadata = {key: value for key, value in recipe.metadata.items() if value is not None}
    return _Contents(metadata, shapes, choose_formats(shapes, kind, stored))


def _examine(contents: _Contents, context: int | None, kv_dtype: str, report: Report) -> None:
    metadata, shapes = contents.metadata, contents.shapes
    check_is_model(metadata)
    report.parameters = sum(map(prod, shapes.values()))
    report.formats = sorted(set(contents.formats.values()))
    blueprint = None
    with report.noting():
        survey = partial(
            Blueprint, metadata, vocab_size_of(shapes), shapes.__contains__, shapes=shapes
        )
        blueprint = survey(context=context)
        blueprint.check(shapes)
        shortest = blueprint.context
        if context is None and blueprint.own_context > shortest:
            blueprint = survey(context=blueprint.own_context)
        least = least_budget(blueprint.states, context=shortest, kv_dtype=kv_dtype)
        report.need = Need(blueprint.bytes_in(contents.formats), least.nbytes, shortest)
        if not blueprint.architecture.encodes:
            report.placer = partial(Placer, Parts(blueprint, contents.formats), least=least)
    with report.noting():
        tokenizer = Tokenizer.from_metadata(metadata)
        if blueprint:
            blueprint.check_vocabulary(tokenizer.vocab_size)
    report.blueprint = blueprint
