"""Moves, loads, stores, atomics and asynchronous copies."""

from .floats import pack, unpack
from .instruction import CPP_TYPES, HALF_TYPES, Instruction, elements, translates, width
from .parse import UnsupportedPTX

WINDOWS = {"shared": "shared_window", "local": "local_window"}
# One thread runs at a time and there is no cache, so these change nothing.
ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys")
CACHE_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::", "L2::")


def take_space(op: Instruction) -> str:
    space = op.take("global", "const", "shared", "shared::cta", "local", "param", "param::func")
    return {"const": "global", None: "generic"}.get(space) or space.split("::")[0]


def _pointer(op: Instruction, operand: str, count: int, access: str) -> str:
    """Declares `p`, which points at `count` checked elements."""
    space, address = take_space(op), op.address(operand)
    if op.take("nc"):
        space = "read_only"
    op.ignore(*ORDERINGS, *CACHE_HINTS)
    if count > 1:
        op.require(f"v{count}")
    if space != "param":
        address = f"{space}_at({address}, {count * width(op.type) // 8}, {access}, {op.site})"
    return f"auto p = ({CPP_TYPES[op.type]} *){address};"


@translates("mov")
def move(op: Instruction) -> str:
    targets, sources = map(elements, op.operands)
    if len(targets) == len(sources) == 1:
        return op.write(targets[0], op.type, op.read(sources[0], op.type))
    whole = CPP_TYPES[op.type]
    bits = width(op.type) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = (f"{whole}({op.read(x, f'b{bits}')}) << {i * bits}" for i, x in enumerate(sources))
        return op.result(" | ".join(parts))
    value = op.read(sources[0], op.type)
    return "".join(op.write(x, f"b{bits}", f"{value} >> {i * bits}") for i, x in enumerate(targets))


@translates("ld", "ldu")
def load(op: Instruction) -> str:
    targets = elements(op.operands[0])
    writes = "".join(op.write(target, op.type, f"p[{i}]") for i, target in enumerate(targets))
    return f"{{ {_pointer(op, op.operands[1], len(targets), 'load')} {writes} }}"


@translates("st")
def store(op: Instruction) -> str:
    sources = elements(op.operands[1])
    writes = "".join(f"p[{i}] = {op.read(source, op.type)};" for i, source in enumerate(sources))
    return f"{{ {_pointer(op, op.operands[0], len(sources), 'store')} {writes} }}"


@translates("cvta")
def convert_address(op: Instruction) -> str:
    sign = "-" if op.take("to") else "+"
    return op.result(f"{op.sources()[0]} {sign} {WINDOWS.get(take_space(op), 0)}")


@translates("isspacep")
def is_in_space(op: Instruction) -> str:
    (address,) = op.sources("u64")
    window = WINDOWS.get(take_space(op))
    test = f"{address} - {window} < window_size" if window else f"{address} < shared_window"
    return op.result(test, "pred")


@translates("createpolicy")
def create_cache_policy(op: Instruction) -> str:
    op.ignore("fractional", "L2::")
    return op.result("0")


_UPDATES = {
    "add": "old + b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "min": "old < b ? old : b",
    "max": "old > b ? old : b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


@translates("atom", "red")
def atomic(op: Instruction) -> str:
    address, *values = op.operands[op.name == "atom" :]
    update = _UPDATES[op.require(*_UPDATES)]
    if op.type in HALF_TYPES:
        op.require("noftz")
        format = op.type.removesuffix("x2")
        pairs = zip(unpack(op.type, "old"), unpack(op.type, "b"), strict=True)
        update = pack(op.type, [f"encode(Format::{format}, {x} + {y}, rn, 0)" for x, y in pairs])
    inputs = "".join(
        f", {name} = {op.read(x, op.type)}" for name, x in zip("bc", values, strict=False)
    )
    result = op.result("old") if op.name == "atom" else ""
    pointer = _pointer(op, address, 1, "atomic")
    return f"{{ {pointer} auto old = *p{inputs}; *p = {update}; {result} }}"


@translates("cp")
def copy_async(op: Instruction) -> str:
    op.require("async")
    if op.take("commit_group"):
        return "commit_copies();"
    if op.take("wait_group"):
        return f"wait_for_copies({op.read(op.operands[0], 'u32')});"
    if op.take("wait_all"):
        return "commit_copies(); wait_for_copies(0);"
    op.require("shared", "shared::cta")
    op.require("global")
    to, source, size, *rest = op.operands[:-1] if op.take("L2::cache_hint") else op.operands
    if size not in (("16",) if op.require("ca", "cg") == "cg" else ("4", "8", "16")):
        raise UnsupportedPTX(f"a copy of {size} bytes is not allowed")
    op.ignore("L2::")
    source_size = op.read(rest[0], "u32") if rest else size
    if rest and rest[0] in op.symbols and op.symbols[rest[0]].cpp_type == "bool":
        source_size = f"{source_size} ? 0 : {size}"  # the `ignore-src` form
    return f"copy_async({op.address(to)}, {op.address(source)}, {size}, {source_size}, {op.site});"
