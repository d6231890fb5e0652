"""The `trueno` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from trueno._version import __version__
from trueno.cli.console import exit_status

_COMMANDS = (
    *("run", "chat", "serve", "embed"),
    *("pull", "list", "rm", "inspect", "convert"),
    *("devices", "check", "bench", "tune"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    # Loading makes many objects and little garbage, so frequent collections only slow the start.
    gc.set_threshold(50_000)
    words = sys.argv[1:] if argv is None else argv
    # A command starts sooner without the others' imports.
    names = [word for word in words[:1] if word in _COMMANDS] or _COMMANDS
    arguments = _parser(names).parse_args(words)
    return exit_status(lambda: arguments.run(arguments))


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trueno", description="Tensor graphs and quantized language models on any GPU."
    )
    parser.add_argument("--version", action="version", version=f"trueno {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
