"""The methods for matrix products, convolution and mixtures of experts."""

from collections.abc import Sequence

from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.methods.windows import Paddings, Setting, for_each_axis, paddings
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.elementwise import add
from trueno.graph.ops.experts import Experts, Route, ScoredRoute
from trueno.graph.ops.layout import Reshape, Transpose
from trueno.graph.ops.products import GetRows, Matmul, MulMat
from trueno.graph.rules import require


class ProductMethods(Builder[Id]):
    def matmul(self, a: Id, b: Id) -> Id:
        """a @ b, with batch axes that broadcast."""
        return queue(self, Matmul(), a, b)

    def mul_mat(self, x: Id, w: Id) -> Id:
        """x @ w.T, for `w` in any weight format."""
        return queue(self, MulMat(), x, w)

    def get_rows(self, w: Id, ids: Id) -> Id:
        """w[ids] as float32, for `w` in any weight format."""
        return queue(self, GetRows(), w, ids)

    def conv(
        self,
        x: Id,
        weight: Id,
        bias: Id | None = None,
        *,
        stride: Setting = 1,
        padding: Paddings = 0,
        dilation: Setting = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: Setting = 0,
    ) -> Id:
        """Convolves x (images, channels, one to three axes), as PyTorch and ONNX do.

        `weight` is (filters, channels / groups, window...), or if `transposed`, (channels,
        filters / groups, window...). A setting is one number, or one for each axis. A padding may
        also be a pair, for before and after.
        """
        axes = len(graph_of(self).node(x).shape) - 2
        require(1 <= axes <= 3, f"conv: x has shape {x.shape}, not two axes and one to three more")
        extra = for_each_axis("conv: output_padding", output_padding, axes)
        require(transposed or not any(extra), "conv: output_padding needs transposed=True")
        pairs = paddings("conv: padding", padding, axes)
        operation = Conv(
            for_each_axis("conv: stride", stride, axes),
            tuple((first, last - more) for (first, last), more in zip(pairs, extra, strict=True)),
            for_each_axis("conv: dilation", dilation, axes),
            groups,
            bool(transposed),
        )
        if transposed:
            weight = self._by_filter(weight, operation.groups)
        result = queue(self, operation, x, weight)
        if bias is None:
            return result
        filters, found = result.shape[1], graph_of(self).node(bias).shape
        require(
            found == (filters,), f"conv: bias has shape {found}, but there are {filters} filters"
        )
        return queue(self, add, result, queue(self, Reshape((filters, *[1] * axes)), bias))

    def route(
        self,
        logits: Id,
        k: int,
        normalize: bool = True,
        *,
        score: str = "softmax",
        bias: Id | None = None,
        groups: int = 1,
        groups_used: int = 1,
        scale: float = 1.0,
    ) -> tuple[Id, Id]:
        """The ids of each token's `k` best experts, best first, and their weights.

        An expert's score is the "softmax" or the "sigmoid" of the logits. The weights are the
        chosen scores times `scale`, after `normalize` has made their sum 1. `bias` is added to the
        scores for choosing only. With `groups`, the experts form so many equal runs, and only the
        `groups_used` whose two best experts have the largest sum are chosen from.
        """
        graph = graph_of(self)
        if bias is None and (score, groups, groups_used, scale) == ("softmax", 1, 1, 1):
            ids, weights = graph.add(Route(k, bool(normalize)), (logits,))
        else:
            op = ScoredRoute(k, bool(normalize), score, groups, groups_used, scale)
            ids, weights = graph.add(op, (logits,) if bias is None else (logits, bias))
        return ids, weights

    def experts(
        self,
        x: Id,
        ids: Id,
        weights: Id,
        gate: Id,
        up: Id,
        down: Id,
        activation: str = "silu",
        biases: Sequence[Id] | None = None,
    ) -> Id:
        """Each token through the gated feed-forward networks that it chose, summed by `weights`.

        `gate`, `up` and `down` are (experts, rows, columns) in any weight format, and `biases`
        has an (experts, rows) for each. `activation` is "silu", "gelu_tanh", "relu" or "gpt_oss".
        """
        return queue(self, Experts(activation), x, ids, weights, gate, up, down, *(biases or ()))

    def _by_filter(self, weight: Id, groups: int) -> Id:
        """A transposed convolution's weights, in the order of the other kind."""
        require(
            len(graph_of(self).node(weight).shape) >= 3
            and groups >= 1
            and weight.shape[0] % groups == 0,
            f"conv: weight has shape {weight.shape}, which is not {groups} groups of windows",
        )
        channels, filters, *window = weight.shape
        split = queue(self, Reshape((groups, channels // groups, filters, *window)), weight)
        swapped = queue(self, Transpose((0, 2, 1, *range(3, len(split.shape)))), split)
        return queue(self, Reshape((groups * filters, channels // groups, *window)), swapped)
