"""A model's tensors by name, wherever the file keeps them, and the ops that apply them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from trueno.graph.handle import NodeId
from trueno.llm.models.trace import Cut, Trace, Weight
from trueno.quant.host import Shape

#: How the names of an adapter's two factors end. The second comes with the adapter's scale in it.
LORA_A, LORA_B = "weight.lora_a", "weight.lora_b"
_RMS_EPSILON, _LAYER_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


class Parameters:
    """The tensors whose names start with `prefix`."""

    def __init__(self, trace: Trace, prefix: str) -> None:
        self.trace, self.g = trace, trace.g
        self.prefix = trace.model.prefix + prefix
        #: For each matrix that this file has merged with others: their tensor, and its rows there.
        self._merged: dict[str, tuple[str, Cut]] = {}

    def allow_merged(self, merged: str, **sizes: int) -> None:
        """Files may hold the matrices in `sizes`, each with so many rows, as the one `merged`."""
        if self.has(f"{merged}.weight"):
            for name, cut in zip(sizes, _cuts(list(sizes.values())), strict=True):
                self._merged[name] = merged, cut

    def has(self, name: str) -> bool:
        stem, dot, suffix = name.rpartition(".")
        if stem in self._merged:
            stem, _ = self._merged[stem]
        return self.trace.model.has(self.prefix + stem + dot + suffix)

    def rows_of(self, name: str, default: int) -> int:
        """Those of a matrix whose size the file's keys do not tell."""
        shape = self.trace.model.shapes.get(self.prefix + name)
        return shape[0] if shape else default

    def ignore(self, *starts: str) -> None:
        """Files may hold tensors whose names start so, to no purpose."""
        self.trace.spare += [self.prefix + start for start in starts]

    def tensor(self, name: str, *shape: int, packed: bool = False) -> NodeId:
        return self.trace.use(Weight(self.prefix + name, shape, shape, packed))

    def parts(
        self, name: str, sizes: Sequence[int], *columns: int, groups: int = 1, stack: Shape = ()
    ) -> list[NodeId]:
        """The parts of a tensor that has `sizes` rows of each in turn, `groups` times over.

        A bias has no `columns`. `stack` counts the experts, which have one such tensor each.
        """
        stem, _, suffix = name.rpartition(".")
        return self._parts(stem, suffix, self._merged.get(stem), sizes, columns, groups, stack)

    def _parts(
        self,
        stem: str,
        suffix: str,
        merged: tuple[str, Cut] | None,
        sizes: Sequence[int],
        columns: Shape,
        groups: int,
        stack: Shape = (),
    ) -> list[NodeId]:
        rows = groups * sum(sizes)
        outer: tuple[Cut, ...] = ()
        if merged:
            stem, place = merged
            rows, outer = place.period, (place,)
        name, stored = f"{self.prefix}{stem}.{suffix}", (*stack, rows, *columns)
        parts = []
        for size, cut in zip(sizes, _cuts(sizes), strict=True):
            cuts = (*outer, cut) if len(sizes) > 1 else outer
            shape = (*stack, groups * size, *columns)
            parts.append(self.trace.use(Weight(name, stored, shape, bool(columns), cuts)))
        return parts

    def linear(self, x: NodeId, name: str, size: int) -> NodeId:
        return self.linears(x, name, [size])[0]

    def linears(self, x: NodeId, name: str, sizes: Sequence[int], groups: int = 1) -> list[NodeId]:
        """Products with the `parts` of one matrix, and their biases if there are any."""
        matrices = self.parts(f"{name}.weight", sizes, x.shape[-1], groups=groups)
        results = [self.scaled(self.g.mul_mat(x, matrix), name) for matrix in matrices]
        if self.has(f"{name}.bias"):
            biases = self.parts(f"{name}.bias", sizes, groups=groups)
            results = list(map(self.g.add, results, biases))
        self.trace.products += groups * sum(sizes) * x.shape[-1]
        self.trace.widest = max(self.trace.widest, groups * max(sizes))
        return self.adapted(results, x, name, sizes, groups)

    def factors(self, name: str, count: int = 1) -> NodeId | None:
        """What a file in NVFP4 multiplies a matrix by, or each of `count` experts."""
        stem = self._merged[name][0] if name in self._merged else name
        if self.trace.model.shapes.get(f"{self.prefix}{stem}.scale") != (count,):
            return None
        self.ignore(f"{stem}.input_scale")  # Activations are never rounded to four bits.
        return self.tensor(f"{stem}.scale", count)

    def scaled(self, product: NodeId, name: str) -> NodeId:
        factor = self.factors(name)
        return product if factor is None else product * factor

    def adapted(
        self, results: list[NodeId], x: NodeId, name: str, sizes: Sequence[int], groups: int = 1
    ) -> list[NodeId]:
        """The products of x with the parts of a matrix, plus what an adapter adds to them.

        Its two factors may be for the matrix alone, or for the tensor that has merged it.
        """
        is_own = self.trace.model.has(f"{self.prefix}{name}.{LORA_A}")
        merged = None if is_own else self._merged.get(name)
        first = f"{merged[0] if merged else name}.{LORA_A}"
        if not (rank := self.rows_of(first, 0)):
            return results
        narrow = self.g.mul_mat(x, self.tensor(first, rank, x.shape[-1], packed=True))
        seconds = self._parts(name, LORA_B, merged, sizes, (rank,), groups)
        return [y + self.g.mul_mat(narrow, b) for y, b in zip(results, seconds, strict=True)]

    def linear_by_head(self, x: NodeId, name: str, size: int) -> NodeId:
        """(tokens, heads, size): each head of (tokens, heads, columns) has its own matrix."""
        _, heads, columns = x.shape
        stored, held = (heads, size, columns), (heads, columns, size)
        weight = Weight(f"{self.prefix}{name}.weight", stored, held, False, is_transposed=True)
        matrices = self.trace.use(weight)
        self.trace.products += heads * size * columns
        result: NodeId = (x.transpose(1, 0, 2) @ matrices).transpose(1, 0, 2)
        return result

    def layer_norm(self, x: NodeId, name: str, has_bias: bool = True, eps: float = 0) -> NodeId:
        size, eps = x.shape[-1], eps or self._epsilon(_LAYER_EPSILON, _RMS_EPSILON)
        gain = self.tensor(f"{name}.weight", size)
        if has_bias or self.has(f"{name}.bias"):
            return self.g.layer_norm(x, gain, self.tensor(f"{name}.bias", size), eps)
        return self.g.layer_norm(x, gain, self.g.constant(np.zeros(size, np.float32)), eps)

    def norm(self, x: NodeId, name: str, size: int | None = None, eps: float = 0) -> NodeId:
        """RMSNorm over each row, or over each head of `size` values. `eps` replaces the model's."""
        return self.norm_by(x, self.tensor(f"{name}.weight", size or x.shape[-1]), size, eps)

    def norm_by(
        self, x: NodeId, gain: NodeId | None, size: int | None = None, eps: float = 0
    ) -> NodeId:
        eps = eps or self._epsilon(_RMS_EPSILON, _LAYER_EPSILON)
        if gain is None:
            gain = self.g.constant(np.ones(size or x.shape[-1], np.float32))
        if size is None:
            return self.g.rms_norm(x, gain, eps)
        return self.g.reshape(self.g.rms_norm(self.g.reshape(x, (-1, size)), gain, eps), x.shape)

    def _epsilon(self, key: str, other_key: str) -> float:
        """llama.cpp's converter chooses the key by the config's spelling, not by the norm."""
        settings = self.trace.model.settings
        return settings.number(key, settings.get(other_key))


def _cuts(sizes: Sequence[int]) -> list[Cut]:
    return [Cut(start, stop, sum(sizes)) for start, stop in pairwise(accumulate(sizes, initial=0))]
