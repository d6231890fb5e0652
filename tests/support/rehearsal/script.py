"""Runs scripts/gpu-check with the time, and the size of benchmarks, that a simulator needs."""

import sys
from pathlib import Path
from types import ModuleType

SCRIPT = Path(__file__).resolve().parents[3] / "scripts" / "gpu-check"
TINY_BENCHMARKS = """
import sys
from tests.support.tools import TINY_SCALE
from trueno.bench.plan import Scale
from trueno.cli import main
Scale.of = lambda **kind: TINY_SCALE
sys.exit(main(sys.argv[1:]))
"""


def load_script():
    module = ModuleType("gpu_check")
    module.__file__ = str(SCRIPT)
    exec(compile(SCRIPT.read_text("utf-8"), SCRIPT, "exec"), vars(module))
    return module


if __name__ == "__main__":
    script = load_script()
    script.BUDGETS = dict.fromkeys(script.BUDGETS, 3600)
    script.BENCHMARK[:2] = ["-c", TINY_BENCHMARKS]  # In place of `-m trueno`.
    sys.exit(script.main())
