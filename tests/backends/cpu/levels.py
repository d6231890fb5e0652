"""`trueno check` with the code for one instruction set: `python -m tests.backends.cpu.levels Neon`.

It needs no pytest, so a bare Python under an emulator can run it.
"""

import sys

import trueno
from trueno.backends.cpu import open_native
from trueno.backends.cpu.llvm.processor import PROCESSORS
from trueno.check.cases import all_cases
from trueno.check.compare import check

BY_NAME = {processor.name: processor for processor in PROCESSORS}


def outcomes(processor, cases):
    with open_native(trueno.Config("cpu"), processor, threads=2) as device:
        return list(check(device, cases))


if __name__ == "__main__":
    found = outcomes(BY_NAME[sys.argv[1]], all_cases())
    failures = [outcome for outcome in found if not outcome.passed]
    print(*failures, f"{len(found) - len(failures)} of {len(found)} cases passed", sep="\n")
    sys.exit(bool(failures))
