"""Find the fastest tile shapes for a device, and keep them for later runs."""

from argparse import ArgumentParser, Namespace

from trueno.backends.selection import open_device
from trueno.check.environment import settings
from trueno.cli import options
from trueno.tune.search import Tuner


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="search, but store nothing")
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    with open_device(options.configuration(arguments)) as device:
        tuner = Tuner(device)
        print(f"device: {device.info}\nfrom:   {settings(tuner.tiles)}\n", flush=True)
        for trial in tuner.search():
            choice = f"{trial.parameter}={trial.value}"
            speedup = "" if trial.speedup is None else f"{trial.speedup:.2f}x"
            detail = f": {trial.detail.splitlines()[0]}" if trial.detail else ""
            print(f"{choice:<22}{speedup:>7}  {trial.verdict}{detail}", flush=True)
        print(f"\nbest:   {settings(tuner.tiles)}", flush=True)
        if not arguments.dry_run:
            print(f"stored: {tuner.store()}")
    return 0
