"""Download a model, and give it a short name that every command takes."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from trueno.cli import options
from trueno.cli.console import note
from trueno.core.errors import InvalidValueError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.hub import hub_name, local_path
from trueno.llm.files.pulled import PulledModel, checked_name, find_pulled
from trueno.llm.inspection import inspect
from trueno.llm.sources import resolve_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--name", help="what to call it (default: its own name, in lower case)")
    options.add_quantize_option(parser)


def run(arguments: Namespace) -> int:
    chosen = arguments.name and checked_name(arguments.name)
    source, quantize = arguments.model, arguments.quantize
    if (earlier := find_pulled(source)) and not os.path.exists(source):
        source, quantize = earlier.source, quantize or earlier.quantize
        chosen = chosen or earlier.name
    path = local_path(source)
    source = os.path.abspath(path) if path else hub_name(source)
    report = inspect(source, quantize=quantize)
    if report.problems or not report.blueprint:
        raise InvalidValueError(f"{arguments.model} will not run: {'; '.join(report.problems)}")
    file = resolve_model(source, quantize, progress=True).absolute()
    kind = _main_format(file)
    name = chosen or _free_name(_own_name(source, path), kind, source, quantize)
    if not _is_free(name, source, quantize):
        raise InvalidValueError(f"{name} is another model; give a new --name, or trueno rm {name}")
    is_encoder = report.blueprint.architecture.encodes
    PulledModel(name, source, quantize, str(file), kind, is_encoder).save()
    note(f"pulled {source}; try: trueno {'embed' if is_encoder else 'run'} {name}")
    print(name)
    return 0


def _own_name(source: str, path: Path | None) -> str:
    """The name of "unsloth/Qwen3.5-4B-GGUF:Q4_K_M" is "qwen3.5-4b"."""
    name = os.path.basename(source) if path else re.split("[/@:]", source)[1]
    name = re.sub(r"(-\d{5}-of-\d{5})?[-_.]gguf$", "", name.lower())
    return re.sub(r"[^a-z0-9._-]+", "-", name).strip("._-")[:80] or "model"


def _free_name(name: str, kind: str, source: str, quantize: str | None) -> str:
    """A second type of one model is told apart by that type."""
    return name if _is_free(name, source, quantize) else f"{name}:{kind}"


def _is_free(name: str, source: str, quantize: str | None) -> bool:
    holder = find_pulled(name)
    return holder is None or (holder.source, holder.quantize) == (source, quantize)


def _main_format(file: Path) -> str:
    sizes: Counter[str] = Counter()
    for tensor in GgufFile.open(file).tensors.values():
        sizes[tensor.dtype] += tensor.nbytes
    return sizes.most_common(1)[0][0]
