"""Tries a large grammar in a process of its own, before this one compiles it.

llguidance follows references by recursion, so a long chain of them overflows the stack and ends
the process, and some patterns take it minutes. A short grammar with small counts has room for
neither.
"""

import functools
import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from trueno.core.errors import InvalidValueError
from trueno.llm.text.abandonment import check_wanted

_SAFE_CHARACTERS = 1000
_SAFE_REPEATS = 10_000
MAX_SECONDS = 5.0
_POLL_SECONDS = 0.05
#: Above llguidance's own, which end at 500 optional keys.
LIMITS = {"max_items_in_row": 50_000, "step_max_items": 500_000}

_COUNT = re.compile(r'(?:\{(?:\d*,)?|"m(?:in|ax)(?:Length|Items)": )(\d{1,9})')
_TOO_COMPLEX = "the schema or grammar is too complex"
# Its stack is as small as that of any thread which may compile the grammar afterwards. It takes a
# few steps too, since some of the work waits for the first byte.
_PROGRAM = f"""
import sys, threading
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

def work():
    for grammar in sys.stdin:
        limits = LLParserLimits(verbose_errors=False, **{LIMITS})
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            continue
        for _ in range(4):
            allowed = matcher.compute_logit_bias()[:255]
            if matcher.is_error() or not any(allowed):
                break
            matcher.consume_token(allowed.index(max(allowed)))
        if matcher.is_error():
            return print(matcher.get_error().splitlines()[0])

threading.stack_size(2**20)
threading.Thread(target=work).start()
"""


def check_survivable(sources: Iterable[object]) -> None:
    grammars = (json.dumps({"grammars": [source]}) for source in sources)
    if risky := "\n".join(filter(_is_risky, grammars)):
        _try(risky)


def _is_risky(grammar: str) -> bool:
    if len(grammar) > _SAFE_CHARACTERS:
        return True
    return math.prod(max(1, int(count)) for count in _COUNT.findall(grammar)) > _SAFE_REPEATS


@functools.lru_cache(maxsize=64)
def _try(grammars: str) -> None:
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *sys.path]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as trial:
        complaint = _output_of(trial, grammars.encode())
    if trial.returncode:
        raise InvalidValueError(f"{_TOO_COMPLEX}: its references go too deep")
    if complaint:
        raise InvalidValueError(f"{_TOO_COMPLEX}: {complaint[:400]}")


def _output_of(trial: subprocess.Popen[bytes], given: bytes) -> str:
    deadline = time.monotonic() + MAX_SECONDS
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(trial.communicate, given)
        try:
            while time.monotonic() < deadline:
                check_wanted()
                with suppress(TimeoutError):
                    return output.result(_POLL_SECONDS)[0].decode(errors="replace").strip()
        finally:
            trial.kill()
    raise InvalidValueError(f"{_TOO_COMPLEX}: it took over {MAX_SECONDS:g} s to compile")
