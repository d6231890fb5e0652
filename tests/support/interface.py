"""The public interface, as a record of its names and as the manual's reference.

To write both anew:  python -m tests.support.interface
"""

import ast
import enum
import inspect
import re
import textwrap
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import trueno
from trueno.backends.selection import DeviceList
from trueno.graph.handle import NodeId
from trueno.graph.methods import OpMethods
from trueno.graph.numpy import table, ufuncs
from trueno.graph.ops.elementwise import UFUNCS
from trueno.llm.engine.scheduler import ModelStats
from trueno.llm.model import ChatOptions, Options
from trueno.llm.placement.report import Placement, Share
from trueno.llm.text.tokenizer import Tokenizer
from trueno.runtime.device import DeviceStats
from trueno.runtime.dispatch import RecordingDispatch
from trueno.runtime.driver import DeviceInfo
from trueno.runtime.profile import KernelTime, Profile
from trueno.tracing.jit import Jitted

ROOT = Path(__file__).parents[2]
RECORD, REFERENCE = ROOT / "tests/public_interface.txt", ROOT / "docs/reference/api.md"

# Users meet these without naming them, and construct none of them.
RETURNED = [DeviceList, DeviceInfo, DeviceStats, Profile, KernelTime, ModelStats, Tokenizer]
RETURNED += [Placement, Share, RecordingDispatch, Jitted]
NOT_CONSTRUCTED = {"Buffer", "BufferId", "Device", "Program", "Model", "Encoder", "Network"}
NOT_CONSTRUCTED |= {returned.__name__ for returned in RETURNED}
#: Of these classes, only these members are for users.
ONLY = {
    Tokenizer: {"encode", "decode", "encode_prompt", "vocab_size", "has_chat_template"}
    | {"bos_id", "eos_id", "end_ids"},
    RecordingDispatch: {"buffer", "device", "emit", "scratch"},
    Jitted: {"run"},
}


class Entry(NamedTuple):
    #: The class that it is a member of, or else its own name.
    owner: str
    line: str
    text: str = ""
    #: The class that defines it.
    home: type | None = None


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def own_text(thing):
    text = inspect.getdoc(thing) if getattr(thing, "__doc__", None) else ""
    return "" if re.match(r"\w+\(.*\)$", text) else text  # A dataclass's is its signature.


def attributes(cls):
    """Those that its body or its `__init__` assigns, each with the `#:` comment above it."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines, body, found = source.splitlines(), ast.parse(source).body[0].body, {}
    starts = [node for node in body if getattr(node, "name", "") == "__init__"]
    stored = [
        node for start in starts for node in ast.walk(start) if isinstance(node, ast.Attribute)
    ]
    named = [
        (n.attr, n)
        for n in stored
        if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"
    ]
    named += [(node.target.id, node) for node in body if isinstance(node, ast.AnnAssign)]
    for name, node in named:
        above = takewhile(lambda line: "#:" in line, reversed(lines[: node.lineno - 1]))
        below = re.match(r'\s*"""(.*)"""', "".join(lines[node.end_lineno :][:1]))
        comment = " ".join(line.partition("#: ")[2] for line in reversed(list(above)))
        found[name] = comment or (below[1] if below else "")
    return found


def describe(name, thing, owner=None, home=None):
    owner = owner or name
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        prefix = "async " * inspect.iscoroutinefunction(thing)
        yield Entry(owner, f"{prefix}{name}{signature(thing)}", own_text(thing), home)
    elif not inspect.isclass(thing) or issubclass(thing, Exception):
        has_text = isinstance(thing, property | type) or inspect.ismodule(thing)
        yield Entry(owner, name, own_text(thing) if has_text else "", home)
    elif issubclass(thing, enum.Enum):
        yield Entry(owner, name, own_text(thing))
        listed = re.findall(r"^    (\w+) = ", inspect.getsource(thing), re.MULTILINE)
        yield from (Entry(owner, f"{name}.{member}") for member in listed)
    else:
        constructed = thing.__name__ not in NOT_CONSTRUCTED and inspect.isfunction(thing.__init__)
        yield Entry(
            owner, name + (signature(thing.__init__) if constructed else ""), own_text(thing)
        )
        yield from members(name, thing)


def members(name, cls):
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("trueno")]
    fields = {member: (text, base) for base in bases for member, text in attributes(base).items()}
    homes = {member: base for base in bases for member in vars(base)}
    for member in sorted(ONLY.get(cls) or {*fields, *homes} - {"of", "noun"}):
        if member.startswith("_"):
            continue
        if member in fields and not isinstance(getattr(cls, member, None), property):
            yield Entry(name, f"{name}.{member}", *fields[member])
        elif getattr(getattr(cls, member), "__name__", "") == "<lambda>":
            yield Entry(name, f"{name}.{member}(...)", home=homes[member])
        else:
            yield from describe(f"{name}.{member}", getattr(cls, member), name, homes[member])


def entries():
    for module in (trueno, trueno.llm, trueno.serve, trueno.onnx):
        prefix = f"{module.__name__}.".removeprefix("trueno.")
        for name in module.__all__:
            yield from describe(prefix + name, getattr(module, name))
    for returned in RETURNED:
        yield from describe(returned.__name__, returned)
    texts = attributes(ChatOptions) | attributes(Options)
    for name in Options.__annotations__:
        yield Entry("llm options", f"llm option {name}", texts.get(name, ""))


def record():
    return "".join(f"{entry.line}\n" for entry in entries())


def numpy_names():
    functions = {f"{f.__module__}.{f.__name__}".removeprefix("numpy.") for f in table.FUNCTIONS}
    return sorted(functions), sorted(
        {u.__name__ for u in (*UFUNCS, *ufuncs.DERIVED)} | {"matmul", "power"}
    )


def _wrapped(names):
    return textwrap.fill(
        ", ".join(f"`{name}`" for name in names) + ".", 100, break_on_hyphens=False
    )


def _section(title, head, rows):
    """A row for each member that has something to say. The others are only listed."""
    parts = [f"## {title}", *([f"`{head.line}`"] if "(" in head.line else []), head.text]
    told, others = [], []
    for row in rows:
        line = re.sub(rf"{re.escape(row.owner)}\.|llm option ", "", row.line, count=1)
        if row.text:
            told.append(f"| `{line}` | {' '.join(row.text.split())} |".replace("\\|", "|"))
        elif not line.partition("(")[0].endswith("_sync"):
            others.append(line.removesuffix("(...)"))
    parts += ["\n".join(["| | |", "| --- | --- |", *told])] if told else []
    parts += [("Also: " if told else "") + _wrapped(others)] if others else []
    return "\n\n".join(filter(None, parts))


def reference():
    intro = (
        "# API reference\n\n"
        "Made from the docstrings by `python -m tests.support.interface`. Each `async` call has a\n"
        "blocking twin that ends in `_sync`."
    )
    sections, ops = [intro], {}
    for owner, group in groupby(entries(), lambda entry: entry.owner):
        rows = list(group)
        head = rows.pop(0) if owner != "llm options" else Entry(owner, "", own_text(Options))
        shared = [row for row in rows if row.home in OpMethods.__mro__]
        ops |= {row.line.partition(".")[2]: row for row in shared}
        if shared:
            head = head._replace(text=f"{head.text} It has all the [op methods](#op-methods).")
        if owner == "BufferId":
            head = head._replace(text=own_text(NodeId))
        if head.text or rows:
            sections.append(_section(owner, head, [row for row in rows if row not in shared]))
    sections.append(_section("Op methods", Entry("", "", own_text(OpMethods)), ops.values()))
    functions, maps = numpy_names()
    sections += ["## NumPy's functions", "These queue ops on handles, and run inside `jit`."]
    sections += [_wrapped(functions), "The ufuncs:", _wrapped(maps)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    RECORD.write_text(record(), "utf-8")
    REFERENCE.write_text(reference(), "utf-8")
