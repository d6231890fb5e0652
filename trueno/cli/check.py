"""Run every op and weight format on a device, and compare with NumPy."""

import time
from argparse import ArgumentParser, Namespace
from itertools import groupby

from trueno.backends.cpu import NUMPY
from trueno.backends.selection import open_device
from trueno.check.cases import all_cases
from trueno.check.compare import Outcome, check
from trueno.check.environment import describe_device, describe_host
from trueno.cli import options
from trueno.cli.console import warn

_ROW = "{:<12}  {:>6}  {:>6}  {:>11}  {}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="print a row for each case")
    options.add_device_options(parser)


def run(arguments: Namespace) -> int:
    started, outcomes = time.perf_counter(), list[Outcome]()
    with open_device(options.configuration(arguments)) as device:
        if device.info.name == NUMPY:
            warn("NumPy is the reference itself, so this shows only that every case runs")
        # First, so that it is on the screen even if a driver takes the process down.
        for name, value in (describe_host() | describe_device(device)).items():
            print(f"{name + ':':<10}{value}")
        print("\n" + _ROW.format("kernels", "passed", "failed", "worst error", "").rstrip())
        for group, cases in groupby(all_cases(), lambda case: case.group):
            found = list(check(device, cases))
            for row in [[outcome] for outcome in found] if arguments.verbose else [found]:
                failed = sum(not outcome.passed for outcome in row)
                worst = f"{max(outcome.error for outcome in row):.1e}"
                remark = f"{'FAILED' if failed else 'ok'} {row[0].case.name * arguments.verbose}"
                print(
                    _ROW.format(group, len(row) - failed, failed, worst, remark.strip()), flush=True
                )
            outcomes += found

    failures = [outcome for outcome in outcomes if not outcome.passed]
    print("", *failures, sep="\n")
    seconds = time.perf_counter() - started
    print(f"{len(outcomes) - len(failures)} of {len(outcomes)} cases passed in {seconds:.0f} s.")
    if failures:
        print("Paste all of this into a bug report.")
    return 1 if failures else 0
