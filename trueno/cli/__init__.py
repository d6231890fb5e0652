"""The `trueno` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import gc
from collections.abc import Sequence

from trueno._version import __version__
from trueno.cli import bench, chat, check, convert, devices, embed, inspect, run, serve, tune
from trueno.cli.console import exit_status

_COMMANDS = (run, chat, serve, embed, convert, inspect, devices, check, bench, tune)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    # Loading makes many objects and little garbage, so frequent collections only slow the start.
    gc.set_threshold(50_000)
    arguments = _parser().parse_args(argv)
    return exit_status(lambda: arguments.run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trueno", description="Tensor graphs and quantized language models on any GPU."
    )
    parser.add_argument("--version", action="version", version=f"trueno {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
