"""Instructions that a warp executes together."""

from .instruction import Instruction, elements, translates
from .memory import take_space
from .parse import UnsupportedPTX


@translates("shfl")
def shuffle(op: Instruction) -> str:
    op.require("sync")
    mode = op.require("up", "down", "bfly", "idx")
    value, _, in_range = op.operands[0].partition("|")
    writes = op.write(value, "b32", "got") + op.write(in_range or "_", "pred", "got >> 32")
    call = f"shuffle(Shuffle::{mode}, {', '.join(op.sources())}, {op.site})"
    return f"{{ u64 got = {call}; {writes} }}"


@translates("vote")
def vote(op: Instruction) -> str:
    op.require("sync")
    predicate, mask = op.sources("pred", "u32")
    yes, no = (f"ballot({sign}{predicate}, {mask}, {op.site})" for sign in ("", "!"))
    outcomes = {"ballot": yes, "any": yes, "all": f"!{no}", "uni": f"!{yes} | !{no}"}
    return op.result(outcomes[op.require(*outcomes)])


@translates("redux", types=("b32", "s32", "u32"))
def reduce(op: Instruction) -> str:
    op.require("sync")
    name = op.require("add", "min", "max", "and", "or", "xor")
    suffix = {"add": "", "min": f"_{op.type}", "max": f"_{op.type}"}.get(name, "_")
    return op.result(f"reduce(Reduce::{name}{suffix}, {', '.join(op.sources())}, {op.site})")


@translates("activemask")
def active_mask(op: Instruction) -> str:
    return op.result(f"active_mask({op.site})")


def _write_words(op: Instruction, first: int) -> str:
    targets = enumerate(elements(op.operands[0]), first)
    return "".join(op.write(target, "b32", f"words[{i}]") for i, target in targets)


@translates("ldmatrix", types=("b16",))
def load_matrices(op: Instruction) -> str:
    count = len(elements(op.operands[0]))
    for modifier in ("sync", "aligned", "m8n8", f"x{count}"):
        op.require(modifier)
    # A generic address needs no conversion: its low 32 bits are the shared address.
    take_space(op)
    transpose = int(bool(op.take("trans")))
    call = f"load_matrices(words, {op.address(op.operands[1])}, {count}, {transpose}, {op.site});"
    return f"{{ u32 words[4]; {call} {_write_words(op, 0)} }}"


#: By the type of the factors.
_MMA_SHAPES = {
    "s8": ("m8n8k16", "m16n8k16", "m16n8k32"),
    "u8": ("m8n8k16", "m16n8k16", "m16n8k32"),
    "f16": ("m16n8k8", "m16n8k16"),
    "bf16": ("m16n8k8", "m16n8k16"),
    "tf32": ("m16n8k4", "m16n8k8"),
}


@translates("mma")
def multiply_matrices(op: Instruction) -> str:
    for modifier in ("sync", "aligned", "row", "col"):
        op.require(modifier)
    d, a, b, c = op.types
    if d != c or not {a, b} <= _MMA_SHAPES.keys():
        raise UnsupportedPTX("unknown combination of types")
    k = op.require(*_MMA_SHAPES[a]).partition("k")[2]
    words = []
    for operand, room in zip(op.operands[1:], (4, 2, 4), strict=True):
        fragment = [op.read(register, "b32") for register in elements(operand)]
        words += fragment + ["0"] * (room - len(fragment))
    saturate = int(bool(op.take("satfinite")))
    shape = f"{{Element::{a}, Element::{b}, {k}, {int(d == 'f16')}, {saturate}}}"
    call = f"mma(words, {shape}, {op.site});"
    return f"{{ u32 words[] = {{{', '.join(words)}}}; {call} {_write_words(op, 6)} }}"
