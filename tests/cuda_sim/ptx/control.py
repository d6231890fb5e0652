"""Branches, calls, barriers and fences."""

from .instruction import Instruction, elements, identifier, translates
from .parse import UnsupportedPTX


@translates("bra")
def branch(op: Instruction) -> str:
    op.take("uni")
    return f"goto {identifier(op.operands[0])};"


@translates("brx")
def indexed_branch(op: Instruction) -> str:
    op.require("idx")
    op.take("uni")
    index, table = op.operands
    targets = elements(op.symbols[table].code)
    cases = " ".join(f"case {i}: goto {identifier(label)};" for i, label in enumerate(targets))
    return f"switch ({op.read(index, 'u32')}) {{ {cases} default: trap({op.site}); }}"


@translates("call")
def call(op: Instruction) -> str:
    op.take("uni")
    (name,) = (operand for operand in op.operands if operand[0] != "(")
    lists = (operand for operand in op.operands if operand[0] == "(")
    arguments = [op.read(each, "u64") for operand in lists for each in elements(operand)]
    if name == "__assertfail":
        message, _, line, *_ = arguments
        return f"assertion_failed(*(u64 *){message}, *(u32 *){line}, {op.site});"
    return f"{identifier(name)}({', '.join(arguments)});"


@translates("ret")
def return_(op: Instruction) -> str:
    op.take("uni")
    return "return;"


@translates("exit")
def exit_(op: Instruction) -> str:
    return "exit_thread();"


@translates("trap")
def trap(op: Instruction) -> str:
    return f"trap({op.site});"


@translates("bar", "barrier")
def barrier(op: Instruction) -> str:
    op.ignore("cta", "aligned")
    if op.take("warp"):
        op.require("sync")
        return f"sync_warp({op.read(op.operands[0], 'u32')}, {op.site});"
    if op.require("sync", "red") == "sync":
        if op.operands != ["0"]:
            raise UnsupportedPTX("only barrier 0, of the whole block, is simulated")
        return f"barrier(false, {op.site});"
    _, vote = op.sources("u32", "pred")
    outcome = {"popc": "votes", "or": "votes != 0", "and": "votes == barrier_arrivals()"}
    result = op.result(outcome[op.require(*outcome)])
    return f"{{ u32 votes = barrier({vote}, {op.site}); {result} }}"


@translates("griddepcontrol")
def control_dependent_grids(op: Instruction) -> str:
    calls = {"wait": "wait_for_earlier_grids();", "launch_dependents": "launch_dependents();"}
    return calls[op.require(*calls)]


@translates("membar", "fence", "prefetch", "prefetchu", "nanosleep")
def no_effect(op: Instruction) -> str:
    """Memory is sequentially consistent here, there is no cache, and a prefetch cannot fault."""
    op.ignore("cta", "gl", "gpu", "sys", "sc", "acq_rel", "local", "L1", "L2")
    return ";"
