"""Checks shaders with Tint, naga, AMD's compiler and FXC.

    python -m tests.compilers tests/graph/ops/test_products.py -k 'q4_k and tiles' --only gemv
    python -m tests.compilers --keep DIR ...; python -m tests.compilers DIR/gemv-1f3a9c.wgsl

The shaders are those that the tests compile, or else whole WGSL files. They are held to the
limits of the profile in TRUENO_TEST_PROFILE, or else to Apple's.
"""

import argparse
import sys
from pathlib import Path

import pytest

from tests.compilers.collect import collecting
from tests.compilers.faults import COMPILERS, find_faults
from tests.support import targets


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", default="", help="the start of the shaders' names")
    parser.add_argument("--most", type=int, help="check only this many")
    parser.add_argument("--keep", type=Path, help="a folder to write the WGSL to")
    for name in COMPILERS:
        parser.add_argument(f"--no-{name.lower()}", action="store_true", help=f"leave {name} out")
    options, rest = parser.parse_known_args()
    status = 0
    if rest and all(name.endswith(".wgsl") for name in rest):
        sources = {Path(name).stem: Path(name).read_text("utf-8") for name in rest}
    else:
        with collecting() as sources:
            status = pytest.main(["-q", *rest])
    names = [name for name in sources if name.startswith(options.only)][: options.most]
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
        for name in names:
            (options.keep / f"{name}.wgsl").write_text(sources[name], "utf-8")
    chosen = {name: sources[name] for name in names}
    compilers = [name for name in COMPILERS if not getattr(options, f"no_{name.lower()}")]
    faults = find_faults(chosen, targets.PROFILE or "apple", compilers, note=print)
    for name, text in faults.items():
        print(f"\n{name}\n{text}")
    print(f"{len(faults)} of {len(names)} shaders have faults")
    return bool(status or faults or not names)


if __name__ == "__main__":
    sys.exit(main())
