"""List the models that were pulled."""

from argparse import ArgumentParser, Namespace

from trueno.cli.console import note
from trueno.core.sizes import size_text
from trueno.llm.files.pulled import PulledModel, all_pulled


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(arguments: Namespace) -> int:
    rows = [_row(model) for model in all_pulled()]
    if not rows:
        note("no model has been pulled yet; get one with: trueno pull MODEL")
        return 0
    rows.insert(0, ("NAME", "KIND", "FORMAT", "SIZE", "SOURCE"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _row(model: PulledModel) -> tuple[str, ...]:
    is_whole = all(part.exists() for part in model.parts)
    size = size_text(sum(part.stat().st_size for part in model.parts)) if is_whole else "missing"
    kind = "encoder" if model.is_encoder else "generator"
    return model.name, kind, model.format, size, model.source
