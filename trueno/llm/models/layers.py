"""The parts that forward passes are written in. Each declares the tensors and state it uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.rope import scaled_rope
from trueno.llm.models.state import Kv
from trueno.llm.models.trace import Cut, Trace, Weight

MAX_LAYERS = 1024


class Parameters:
    """The tensors whose names start with `prefix`, and the ops that apply them."""

    def __init__(self, trace: Trace, prefix: str) -> None:
        self._trace, self._prefix, self.g = trace, prefix, trace.g

    def has(self, name: str) -> bool:
        return self._trace.model.has(self._prefix + name)

    def tensor(self, name: str, *shape: int, packed: bool = False) -> NodeId:
        return self._trace.use(Weight(self._prefix + name, shape, shape, packed))

    def cuts(
        self, name: str, sizes: Sequence[int], *rest: int, groups: int = 1
    ) -> Iterator[NodeId]:
        """The parts of a tensor that has `sizes` rows of each in turn, `groups` times over."""
        stored = (groups * sum(sizes), *rest)
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            cut = Cut(start, stop, sum(sizes)) if len(sizes) > 1 else None
            shape = (groups * (stop - start), *rest)
            yield self._trace.use(Weight(self._prefix + name, stored, shape, bool(rest), cut))

    def linear(self, x: NodeId, name: str, size: int) -> NodeId:
        return self.linears(x, name, [size])[0]

    def linears(self, x: NodeId, name: str, sizes: Sequence[int], groups: int = 1) -> list[NodeId]:
        """Products with the matrices that one tensor fuses, and their biases if there are any."""
        matrices = self.cuts(f"{name}.weight", sizes, x.shape[-1], groups=groups)
        results = [self.g.mul_mat(x, matrix) for matrix in matrices]
        if self.has(f"{name}.bias"):
            biases = self.cuts(f"{name}.bias", sizes, groups=groups)
            results = list(map(self.g.add, results, biases))
        self._trace.products += groups * sum(sizes) * x.shape[-1]
        self._trace.widest = max(self._trace.widest, groups * max(sizes))
        return results

    def norm(self, x: NodeId, name: str, size: int | None = None) -> NodeId:
        """RMSNorm over each row, or over each head of `size` values."""
        return self.norm_by(x, self.tensor(f"{name}.weight", size or x.shape[-1]))

    def norm_by(self, x: NodeId, gain: NodeId) -> NodeId:
        eps = self._trace.model.settings.number("attention.layer_norm_rms_epsilon")
        if gain.shape == x.shape[-1:]:
            return self.g.rms_norm(x, gain, eps)
        heads = self.g.reshape(x, (-1, *gain.shape))
        return self.g.reshape(self.g.rms_norm(heads, gain, eps), x.shape)


class Layer(Parameters):
    """One block of the model. `settings` holds this block's value of any key that is a list."""

    def __init__(self, trace: Trace, number: int, settings: Settings, sliding: bool) -> None:
        super().__init__(trace, f"blk.{number}.")
        self.number, self.settings, self.sliding = number, settings, sliding
        self.width = settings.count("embedding_length")
        self.heads = settings.count("attention.head_count")
        self.kv_heads = settings.count("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            raise InvalidValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        self.head_dim = _head_dim(settings, sliding)

    @property
    def window(self) -> int | None:
        """None if the layer sees the whole context."""
        size = self.settings.count("attention.sliding_window") if self.sliding else None
        return size if size and size < self._trace.model.context else None

    def qkv(self, h: NodeId, normed: bool = False) -> tuple[NodeId, NodeId, NodeId]:
        """Queries, keys and values. `normed` insists on the norms of the heads of the first two."""
        sizes = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        if self.has("attn_qkv.weight"):
            q, k, v = self.linears(h, "attn_qkv", sizes)
        else:
            q, k, v = (self.linear(h, f"attn_{x}", n) for x, n in zip("qkv", sizes, strict=True))
        if normed or self.has("attn_q_norm.weight"):
            q, k = self.head_norm(q, "attn_q_norm"), self.head_norm(k, "attn_k_norm")
        return q, k, v

    def head_norm(self, x: NodeId, name: str) -> NodeId:
        return self.norm(x, name, self.head_dim)

    def attend(self, q: NodeId, k: NodeId, v: NodeId, rope: Rotary, **options: Any) -> NodeId:
        """Attention over this layer's own cache. `options` are those of `g.attention`."""
        if self.window:
            self.settings.refuse(
                f"a context above the sliding window of {self.window} tokens is not supported"
            )
        return self._trace.keep(
            Kv(self.kv_heads, self.head_dim, rope, self.window),
            q.shape,
            lambda view: self.g.attention(
                q, k, v, self.heads, self.kv_heads, cache=view, **options
            ),
        )

    def output(self, attended: NodeId) -> NodeId:
        return self.linear(attended, "attn_output", self.width)

    def mlp(self, h: NodeId) -> NodeId:
        """down(silu(gate(h)) * up(h))."""
        size = self.settings.count("feed_forward_length")
        gate, up = self.linear(h, "ffn_gate", size), self.linear(h, "ffn_up", size)
        return self.linear(self.g.swiglu(gate, up), "ffn_down", self.width)


@dataclass(frozen=True)
class Step:
    """The inputs of a pass. `rows` picks the tokens that need logits, if not all do."""

    tokens: NodeId
    positions: NodeId
    rows: NodeId | None = None
    #: For an encoder, which text of a pair each token belongs to.
    segments: NodeId | None = None


class Net(Parameters):
    """What a forward pass is given."""

    def __init__(self, trace: Trace, step: Step) -> None:
        super().__init__(trace, "")
        self.step, self.settings = step, trace.model.settings
        self.context, self.vocab_size = trace.model.context, trace.model.vocab_size
        self.token_types = trace.model.token_types
        self.width = self.settings.count("embedding_length")
        blocks = self.settings.count("block_count")
        if blocks > MAX_LAYERS:
            raise InvalidValueError(f"block_count is {blocks:,}; the limit is {MAX_LAYERS:,}")
        # The last blocks may belong to a head that predicts further tokens.
        self.depth = blocks - min(self.settings.count_or_zero("nextn_predict_layers"), blocks - 1)
        trace.spare += [f"blk.{number}." for number in range(self.depth, blocks)]

    def embed(self, name: str = "token_embd", size: int | None = None) -> NodeId:
        table = self.tensor(f"{name}.weight", self.vocab_size, size or self.width, packed=True)
        return self.g.get_rows(table, self.step.tokens)

    def layers(self, period: int = 0) -> Iterator[Layer]:
        """If the file has a window, every `period`th layer does without it, unless it says how."""
        windowed = self.settings.count_or_zero("attention.sliding_window") > 0
        pattern = self.pattern("attention.sliding_window_pattern", period)
        for number in range(self.depth):
            yield Layer(
                self._trace, number, self._settings_of(number), windowed and pattern[number]
            )

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer: the key's list, or all but every nth for the key's number n."""
        value = self.settings.get(key, period)
        if isinstance(value, list) and len(value) >= self.depth:
            return [bool(flag) for flag in value]
        every = self.settings.count(key, period) if value != 0 else self.depth + 1
        return [(number + 1) % every > 0 for number in range(self.depth)]

    def rope(self, style: str, whole_pairs: bool = True) -> Rotary:
        """The style "normal" pairs a head's neighbours, and "neox" its two halves."""
        head_dim = _head_dim(self._settings_of(0), sliding=False)
        return scaled_rope(self._trace, style, head_dim, whole_pairs)

    def logits(self, x: NodeId) -> NodeId:
        """The last norm, and the output matrix, for which the embedding may stand in."""
        x = x if self.step.rows is None else self.g.get_rows(x, self.step.rows)
        name = "output.weight" if self.has("output.weight") else "token_embd.weight"
        h = self.norm(x, "output_norm")
        self._trace.products += self.vocab_size * self.width
        return self.g.mul_mat(h, self.tensor(name, self.vocab_size, self.width, packed=True))

    def _settings_of(self, number: int) -> Settings:
        values, blocks = self.settings.values, self.settings.count("block_count")
        own = {
            key: value[number]
            for key, value in values.items()
            if isinstance(value, list) and len(value) == blocks
        }
        return replace(self.settings, values={**values, **own})


def _head_dim(settings: Settings, sliding: bool) -> int:
    usual = max(settings.count("embedding_length") // settings.count("attention.head_count"), 1)
    suffix = "_swa" if sliding and settings.get("attention.key_length_swa") else ""
    size = settings.count(f"attention.key_length{suffix}", usual)
    settings.insist(f"attention.value_length{suffix}", size, "a value size other than the key size")
    return size
