"""Mixtures of experts: the choice of a few for each token, and the products with those alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.core.expr import Expr
from trueno.graph.op import Array, Map, Op
from trueno.graph.ops.activations import Clip, gelu_tanh, relu, sigmoid, silu
from trueno.graph.ops.products import check_weights
from trueno.graph.ops.rows import Softmax
from trueno.graph.rules import check_range, floats, has_axes, integers, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec

#: What the kernels keep a count or a logit for in shared memory.
MOST_EXPERTS = 1024
_ACTIVATIONS = {"silu": silu, "gelu_tanh": gelu_tanh, "relu": relu, "gpt_oss": None}
_SCORES = ("softmax", "sigmoid")
#: A group is rated by the sum of this many of its best scores.
_GROUP_LEADERS = 2
#: Sigmoids can all be zero.
_LEAST_TOTAL = 1e-20
_GPT_OSS_GATE, _GPT_OSS_UP, _GPT_OSS_SLOPE = Clip(high=7), Clip(-7, 7), 1.702


def _check_count(experts: int) -> None:
    require(1 <= experts <= MOST_EXPERTS, f"there are {experts} experts, not 1 to {MOST_EXPERTS}")


class Route(Op):
    """The ids of the `k` largest logits, largest first and then by id, and their weights.

    Those are the softmax of the chosen logits or, without `normalize`, their part of that of all.
    """

    k: int = 1
    normalize: bool = True

    def rule(self, logits: Spec) -> list[Result]:
        floats(logits)
        has_axes("logits", logits, 1)
        *tokens, experts = logits.shape
        _check_count(experts)
        require(1 <= self.k <= experts, f"k is {self.k}, but there are {experts} experts")
        return [Result((*tokens, self.k), "i32"), Result((*tokens, self.k))]

    def numpy(self, logits: Array) -> Any:
        # A NaN comes first, and so reaches the weights.
        ids = np.lexsort((-logits, ~np.isnan(logits)))[..., : self.k]
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        chosen = np.take_along_axis(shares, ids, -1)
        total = (chosen if self.normalize else shares).sum(-1, keepdims=True)
        return ids.astype(np.int32), chosen / total


class ScoredRoute(Op):
    """`Route` with all of its settings, which `ComputeGraph.route` describes.

    The inputs are the logits, and perhaps a bias for each expert.
    """

    k: int = 1
    normalize: bool = True
    score: str = "sigmoid"
    groups: int = 1
    groups_used: int = 1
    scale: float = 1.0
    arity = (1, 2)

    @property
    def label(self) -> str:
        return "route"

    def rule(self, logits: Spec, bias: Spec | None = None) -> list[Result]:
        results = Route(self.k).rule(logits)
        experts = logits.shape[-1]
        require(self.score in _SCORES, f"score is {self.score!r}; use {' or '.join(_SCORES)}")
        require(math.isfinite(self.scale), f"scale must be finite, not {self.scale}")
        if bias is not None:
            floats(bias)
            require(bias.shape == (experts,), f"bias has shape {bias.shape}, not ({experts},)")
        require(
            1 <= self.groups_used <= self.groups and experts % self.groups == 0,
            f"cannot use {self.groups_used} of {self.groups} equal groups of {experts} experts",
        )
        usable = experts // self.groups * self.groups_used
        require(self.k <= usable, f"k is {self.k}, but the groups in use have {usable} experts")
        return results

    def numpy(self, logits: Array, bias: Array | None = None) -> Any:
        scores = (sigmoid if self.score == "sigmoid" else Softmax()).numpy(logits)
        return self._choose(scores, bias, lambda x, count: Route(count).numpy(x)[0])

    def decompose(self, logits: Tensor, bias: Tensor | None = None) -> Any:
        scores = (sigmoid if self.score == "sigmoid" else Softmax())(logits)
        return self._choose(scores, bias, lambda x, count: Route(count)(x)[0])

    def _choose(self, scores: Any, bias: Any, best: Callable[[Any, int], Any]) -> Any:
        """`best(x, count)` gives the places of the largest values in each row."""
        ranked = scores if bias is None else scores + bias
        if self.groups_used < self.groups:
            size = ranked.shape[-1] // self.groups
            grouped = ranked.reshape(*ranked.shape[:-1], self.groups, size)
            leaders = np.take_along_axis(grouped, best(grouped, min(size, _GROUP_LEADERS)), -1)
            used = best(leaders.sum(-1), self.groups_used)
            numbers = np.arange(self.groups, dtype=np.int32)[:, None]
            is_used = np.equal(used[..., None, :], numbers).any(-1, keepdims=True)
            ranked = np.where(is_used, grouped, -np.inf).reshape(ranked.shape)
        ids = best(ranked, self.k)
        weights = np.take_along_axis(scores, ids, -1)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdims=True) + _LEAST_TOTAL)
        return ids, weights * self.scale


class Glu(Map):
    """activation(gate) * up. That of gpt-oss first clips both, and adds 1 to `up`."""

    activation: str = "silu"
    arity = (2, 2)

    def __post_init__(self) -> None:
        require(
            self.activation in tuple(_ACTIVATIONS),
            f"unknown activation {self.activation!r}; use one of {', '.join(_ACTIVATIONS)}",
        )

    def numpy(self, gate: Array, up: Array) -> Any:
        return self._by("numpy", gate, up)

    def formula(self, gate: Expr, up: Expr) -> Any:
        return self._by("formula", gate, up)

    def _by(self, meaning: str, gate: Any, up: Any) -> Any:
        if activation := _ACTIVATIONS[self.activation]:
            return getattr(activation, meaning)(gate) * up
        gate, up = getattr(_GPT_OSS_GATE, meaning)(gate), getattr(_GPT_OSS_UP, meaning)(up)
        return gate * getattr(sigmoid, meaning)(_GPT_OSS_SLOPE * gate) * (up + 1)


class Experts(Op):
    """For each token, the sum of weights * down(glu(gate(x), up(x))) over the experts in `ids`.

    The inputs are x, ids, weights, the three stacks of matrices, and perhaps a bias for each.
    """

    activation: str = "silu"
    arity = (6, 9)

    def rule(
        self, x: Spec, ids: Spec, weights: Spec, gate: Spec, up: Spec, down: Spec, *biases: Spec
    ) -> Result:
        Glu(self.activation)
        floats(x, weights, *biases)
        integers("ids", ids)
        has_axes("x", x, 1)
        has_axes("ids", ids, 1)
        require(
            ids.shape == weights.shape and ids.shape[:-1] == x.shape[:-1] and ids.shape[-1],
            f"ids {ids.shape} and weights {weights.shape} must both have some choices for each "
            f"token of x {x.shape}",
        )
        for name, stack in (("gate", gate), ("up", up), ("down", down)):
            check_weights(name, stack, "experts", "rows", "columns")
        experts, hidden, _ = gate.shape
        _check_count(experts)
        wanted = (experts, hidden, x.shape[-1])
        require(
            gate.shape == up.shape == wanted and down.shape[::2] == (experts, hidden),
            f"x has {x.shape[-1]} columns, so gate {gate.shape} and up {up.shape} must be "
            f"{wanted}, and down {down.shape} must be ({experts}, rows, {hidden})",
        )
        found, rows = [bias.shape for bias in biases], [w.shape[:2] for w in (gate, up, down)]
        require(found in ([], rows), f"the biases have shapes {found}, but must have {rows}")
        return Result((*x.shape[:-1], down.shape[1]))

    def numpy(self, x: Array, ids: Array, weights: Array, *stacks: Array) -> Any:
        check_range("experts: id", ids, len(stacks[0]))
        each = np.zeros((*ids.shape, stacks[2].shape[1]), np.result_type(x, weights))
        for expert in np.unique(ids):
            gate, up, down, *biases = (stack[expert] for stack in stacks)
            gate_bias, up_bias, down_bias = biases or (0, 0, 0)
            chosen = np.broadcast_to(x[..., None, :], (*ids.shape, x.shape[-1]))[ids == expert]
            hidden = Glu(self.activation).numpy(
                chosen @ gate.T + gate_bias, chosen @ up.T + up_bias
            )
            each[ids == expert] = hidden @ down.T + down_bias
        return (each * weights[..., None]).sum(-2)
