"""Remove pulled models, with the GGUF files that trueno downloaded or converted for them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from trueno.cli.console import note
from trueno.core.errors import MissingFileError
from trueno.core.files import cache_directory, file_errors
from trueno.core.sizes import size_text
from trueno.llm.files.companions import projector_name, projectors_beside
from trueno.llm.files.pulled import PulledModel, all_pulled, find_pulled
from trueno.llm.sources import receipt_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name from `trueno list`")


def run(arguments: Namespace) -> int:
    # All are looked up first, so that a slip in one name removes nothing.
    for model in dict.fromkeys([_named(name) for name in arguments.names]):
        sharers = [other.name for other in all_pulled() if other.file == model.file]
        sharers.remove(model.name)
        if model.source == model.file:
            outcome = f"your own file {model.file} stays"
        elif sharers:
            outcome = f"its file stays for {', '.join(sharers)}"
        else:
            outcome = f"that freed {size_text(_delete_files(model))}"
        model.forget()
        note(f"removed {model.name}; {outcome}")
    return 0


def _named(name: str) -> PulledModel:
    from_that_source = [model for model in all_pulled() if model.source == name]
    if len(from_that_source) == 1:
        return from_that_source[0]
    if model := find_pulled(name):
        return model
    raise MissingFileError(f"no pulled model is called {name!r}; trueno list shows the names")


def _companions(file: Path) -> list[Path]:
    """The files that are of no use without this one."""
    if file.is_relative_to(cache_directory().absolute() / "models"):
        return [receipt_of(file), projector_name(file), receipt_of(projector_name(file))]
    # On the hub, all types of a model share one projector.
    others = [Path(model.file) for model in all_pulled() if model.file != str(file)]
    shared = {path for other in others for path in projectors_beside(other)}
    return [path for path in projectors_beside(file) if path not in shared]


def _delete_files(model: PulledModel) -> int:
    """Return the bytes that were freed."""
    freed = 0
    for path in (*model.parts, *_companions(Path(model.file))):
        with file_errors("remove", path):
            content = path.resolve()  # The hub client keeps a link, and the content elsewhere.
            freed += content.stat().st_size if content.exists() else 0
            content.unlink(missing_ok=True)
            path.unlink(missing_ok=True)
    return freed
