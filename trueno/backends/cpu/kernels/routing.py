"""The kernel of `route`, which chooses each token's experts. A task is a token."""

from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart
from trueno.backends.cpu.kernels.ranks import HIGHEST_RANK, id_of, next_rank
from trueno.backends.cpu.kernels.rows import reader, row_sum
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import exp
from trueno.backends.cpu.llvm.processor import Processor
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.experts import Route
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer


@cache
def _route(processor: Processor, normalizes: bool) -> Routine:
    code = Code("route", processor)
    experts, choices = code.integer("experts"), code.integer("choices")
    for token in code.tasks():
        logits = code.buffer("logits") + token * experts
        ids = code.buffer("ids", "i32") + token * choices
        shares = code.buffer("shares") + token * choices
        scores, rank = reader(code, logits), code.variable(HIGHEST_RANK, "i64")
        for n in code.range(0, choices):
            rank.value = next_rank(code, experts, scores, rank.value)
            ids[n] = id_of(rank.value)
        peak = logits[ids[0]]
        for n in code.range(0, choices):
            shares[n] = exp(logits[ids[n]] - peak)
        if normalizes:
            total = row_sum(code, choices, reader(code, shares))
        else:
            total = row_sum(code, experts, lambda at: exp(scores(at) - peak))
        for n in code.range(0, choices):
            shares[n] = shares[n] / total
    return code.finish()


class RoutingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Route: self._lower}

    def _lower(self, node: TensorNode, out: tuple[Buffer, Buffer], logits: Buffer) -> None:
        op, experts = node.operation, logits.shape[-1]
        ids, shares = out
        arguments: Arguments = {
            "ids": ids,
            "shares": shares,
            "logits": logits,
            "experts": experts,
            "choices": op.k,
        }
        kernel = _route(self.processor, op.normalize)
        self.launch(kernel, arguments, tasks=logits.size // experts, task_values=op.k * experts)
