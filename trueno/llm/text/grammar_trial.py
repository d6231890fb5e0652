"""Tries a large grammar in a process of its own, before this one compiles it.

llguidance follows references by recursion, so a long chain of them overflows the stack and ends
the process, and some long patterns take it minutes. A short grammar has room for neither.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Iterable

from trueno.core.errors import InvalidValueError

_SAFE_CHARACTERS = 1000
MAX_SECONDS = 5.0
# Its stack is as small as that of any thread which may compile the grammar afterwards.
_PROGRAM = """
import sys, threading
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher, LLTokenizer
threading.stack_size(2**20)
work = lambda: [LLMatcher(LLTokenizer("byte"), g, log_level=0).compute_bitmask() for g in sys.stdin]
threading.Thread(target=work).start()
"""


def check_survivable(sources: Iterable[object]) -> None:
    grammars = (json.dumps({"grammars": [source]}) for source in sources)
    if large := "\n".join(grammar for grammar in grammars if len(grammar) > _SAFE_CHARACTERS):
        _try(large)


@functools.lru_cache(maxsize=64)
def _try(grammars: str) -> None:
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, *sys.path],
            input=grammars.encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InvalidValueError(
            f"the schema or grammar is too complex: it took over {MAX_SECONDS:g} s to compile"
        ) from None
    if done.returncode:
        raise InvalidValueError("the schema or grammar is too complex: its references go too deep")
