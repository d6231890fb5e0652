"""The released names and signatures. A line of public_interface.txt may be added, but one that
changes or goes breaks users' programs, unless it only gains an optional argument.

To record additions:  python -m tests.test_public_interface > tests/public_interface.txt
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import trueno
from trueno.backends.selection import DeviceList
from trueno.llm.engine.scheduler import ModelStats
from trueno.llm.model import Options
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import DeviceStats
from trueno.runtime.dispatch import RecordingDispatch
from trueno.runtime.driver import DeviceInfo
from trueno.runtime.profile import KernelTime, Profile

# Users meet these without naming them, and construct none of them.
RETURNED = [
    DeviceList,
    DeviceInfo,
    DeviceStats,
    Profile,
    KernelTime,
    ModelStats,
    Tokenizer,
    RecordingDispatch,
]
NOT_CONSTRUCTED = [
    *RETURNED,
    trueno.Buffer,
    trueno.BufferId,
    trueno.Device,
    trueno.Program,
    trueno.llm.Model,
]
TOKENIZER = {"encode", "decode", "encode_prompt", "vocab_size", "has_chat_template"}


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    return "async " * inspect.iscoroutinefunction(function), str(inspect.Signature(bare))


def describe(name, thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        prefix, arguments = signature(thing)
        yield f"{prefix}{name}{arguments}"
    elif not inspect.isclass(thing) or issubclass(thing, Exception):
        yield name
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name}" for member in thing)
    else:
        constructed = thing not in NOT_CONSTRUCTED and inspect.isfunction(thing.__init__)
        yield name + (signature(thing.__init__)[1] if constructed else "")
        own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("trueno")]
        members = {member for names in own for member in names if not member.startswith("_")}
        if dataclasses.is_dataclass(thing):
            members |= {field.name for field in dataclasses.fields(thing)}
        if thing is RecordingDispatch:
            members -= set(vars(trueno.KernelDispatch))
        for member in sorted(TOKENIZER if thing is Tokenizer else members - {"of", "noun"}):
            value = getattr(thing, member, None)
            yield from describe(f"{name}.{member}", None if inspect.isclass(value) else value)


def interface():
    for module, prefix in ((trueno, ""), (trueno.llm, "llm.")):
        for name in module.__all__:
            yield from describe(prefix + name, getattr(module, name))
    for returned in RETURNED:
        yield from describe(returned.__name__, returned)
    yield from (f"llm option {name}" for name in Options.__annotations__)


def test_the_public_interface_is_the_recorded_one():
    assert (
        list(interface())
        == Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    )


if __name__ == "__main__":
    print(*interface(), sep="\n")
