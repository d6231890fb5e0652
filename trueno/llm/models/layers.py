"""The parts that forward passes are written in. Each declares the tensors and state it uses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.rope import scaled_rope
from trueno.llm.models.state import Kv, LayerState, SharedKv
from trueno.llm.models.trace import Trace
from trueno.quant.host import Shape

MAX_LAYERS = 1024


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
        self.q_size, self.kv_size = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.expert_count = settings.count_or_zero("expert_count")

    @property
    def window(self) -> int | None:
        """None if the layer sees the whole context."""
        size = self.settings.count("attention.sliding_window") if self.sliding else None
        return size if size and size < self._trace.model.context else None

    def qkv(self, h: NodeId, normed: bool = False) -> tuple[NodeId, NodeId, NodeId]:
        """Queries, keys and values. `normed` insists on the norms of the heads of the first two."""
        self.allow_merged_qkv()
        q = self.linear(h, "attn_q", self.q_size)
        k, v = self.linear(h, "attn_k", self.kv_size), self.linear(h, "attn_v", self.kv_size)
        if normed or self.has("attn_q_norm.weight"):
            q, k = self.head_norm(q, "attn_q_norm"), self.head_norm(k, "attn_k_norm")
        return q, k, v

    def allow_merged_qkv(self, q_size: int | None = None) -> None:
        q_size = q_size or self.q_size
        self.allow_merged("attn_qkv", attn_q=q_size, attn_k=self.kv_size, attn_v=self.kv_size)

    def head_norm(self, x: NodeId, name: str) -> NodeId:
        return self.norm(x, name, self.head_dim)

    def attend(
        self, q: NodeId, k: NodeId, v: NodeId, rope: Rotary | None, **options: Any
    ) -> NodeId:
        """Attention over this layer's own cache. `options` are those of `g.attention`."""
        state = Kv(self.kv_heads, self.head_dim, rope or Rotary(()), self.window)
        return self.keep(state, q.shape, partial(self._attention, q, k, v, options))

    def attend_shared(self, q: NodeId, owner: int, **options: Any) -> NodeId:
        """Attention over the cache of the layer `owner`. Files may keep K and V all the same."""
        self._trace.spare += [f"{self._prefix}attn_k", f"{self._prefix}attn_v"]
        return self.keep(SharedKv(owner), q.shape, partial(self._attention, q, None, None, options))

    def keep(self, state: LayerState, shape: Shape, op: Callable[[Any], NodeId]) -> NodeId:
        """Declare what this layer remembers. `op` takes a view of it, and gives that `shape`."""
        self._trace.states.append(state)
        if self._trace.buffers is None:
            return self.g.add_leaf(shape)
        return op(self._trace.views[self.number])

    def output(self, attended: NodeId) -> NodeId:
        return self.linear(attended, "attn_output", self.width)

    def mlp(self, h: NodeId, gelu: bool = False, fused: bool = False) -> NodeId:
        """down(silu(gate(h)) * up(h)). A `fused` file has the gate's rows in front of up's."""
        size = self.settings.count("feed_forward_length")
        if fused:
            gate, up = self.linears(h, "ffn_up", [size, size])
        else:
            gate, up = self.linear(h, "ffn_gate", size), self.linear(h, "ffn_up", size)
        hidden = self.g.gelu(gate, "tanh") * up if gelu else self.g.swiglu(gate, up)
        return self.linear(hidden, "ffn_down", self.width)

    def mixture(self, h: NodeId, activation: str = "silu") -> NodeId:
        """The weighted sum of the MLPs that a router chooses for each token."""
        scores = self.linear(h, "ffn_gate_inp", self.settings.count("expert_count"))
        return self.experts(h, *self.route(scores), activation)

    def route(self, scores: NodeId) -> tuple[NodeId, NodeId]:
        """The ids of each token's experts, and their weights."""
        if self.settings.number_or_none("expert_weights_scale"):
            self.settings.insist("expert_weights_scale", 1, "a scale on the experts' weights")
        normalize = bool(self.settings.get("expert_weights_norm", True))
        return self.g.route(scores, self.settings.count("expert_used_count"), normalize=normalize)

    def experts(self, h: NodeId, ids: NodeId, weights: NodeId, activation: str) -> NodeId:
        count, used = self.expert_count, ids.shape[-1]
        usual = self.settings.get("feed_forward_length")
        size = self.settings.count("expert_feed_forward_length", usual)
        self.allow_merged("ffn_gate_up_exps", ffn_gate_exps=size, ffn_up_exps=size)

        def stacked(name: str, rows: int, *columns: int) -> NodeId:
            return self.parts(name, [rows], *columns, stack=(count,))[0]

        gate = stacked("ffn_gate_exps.weight", size, self.width)
        up = stacked("ffn_up_exps.weight", size, self.width)
        down = stacked("ffn_down_exps.weight", self.width, size)
        biases = None
        if activation == "gpt_oss":
            biases = (
                stacked("ffn_gate_exps.bias", size),
                stacked("ffn_up_exps.bias", size),
                stacked("ffn_down_exps.bias", self.width),
            )
        self._trace.products += 3 * used * size * self.width
        self._trace.widest = max(self._trace.widest, used * max(size, self.width))
        return self.g.experts(h, ids, weights, gate, up, down, activation=activation, biases=biases)

    def _attention(
        self, q: NodeId, k: NodeId | None, v: NodeId | None, options: dict[str, Any], view: Any
    ) -> NodeId:
        return self.g.attention(
            q, k, v, self.heads, self.kv_heads, cache=view, window=self.window, **options
        )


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
