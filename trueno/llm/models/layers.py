"""One block of a model, and the parts that it is written in. Each declares what it uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trueno.core.errors import InvalidValueError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.llm.files.reading import Settings
from trueno.llm.models.parameters import Parameters
from trueno.llm.models.state import Kv, LayerState, SharedKv
from trueno.llm.models.trace import Trace
from trueno.quant.host import Shape


class Layer(Parameters):
    """One block of the model. `settings` holds this block's value of any key that is a list."""

    def __init__(self, trace: Trace, number: int, settings: Settings, sliding: bool) -> None:
        super().__init__(trace, f"blk.{number}.")
        self.number, self.settings, self.sliding = number, settings, sliding
        self.width = settings.count("embedding_length")
        self.expert_count = settings.count_or_zero("expert_count")
        #: A hybrid's file marks its other kinds of layer by giving them no KV heads.
        self.attends = settings.get("attention.head_count_kv") != 0

    @property
    def heads(self) -> int:
        return self.settings.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        count = self.settings.count("attention.head_count_kv", self.heads)
        if self.heads % count:
            raise InvalidValueError(f"{self.heads} heads cannot share {count} KV heads")
        return count

    @property
    def head_dim(self) -> int:
        return head_dim_of(self.settings, self.sliding)

    @property
    def q_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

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
        return self.keep(self.cache(rope), q.shape, partial(self._attention, q, k, v, options))

    def cache(self, rope: Rotary | None) -> Kv:
        return Kv(self.kv_heads, self.head_dim, rope or Rotary(()), self.window)

    def attend_shared(self, q: NodeId, owner: int, **options: Any) -> NodeId:
        """Attention over the cache of the layer `owner`. Files may keep K and V all the same."""
        self.ignore("attn_k", "attn_v")
        return self.keep(SharedKv(owner), q.shape, partial(self._attention, q, None, None, options))

    def keep(self, state: LayerState, shape: Shape, op: Callable[[Any], NodeId]) -> NodeId:
        """Declare what this layer remembers. `op` takes a view of it, and gives that `shape`."""
        self._trace.states.append(state)
        if self._trace.buffers is None:
            return self.g.add_leaf(shape)
        return op(self._trace.views[len(self._trace.states) - 1])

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
        self._trace.expert_products += 3 * used * size * self.width
        self._trace.widest = max(self._trace.widest, used * max(size, self.width))
        return self.g.experts(h, ids, weights, gate, up, down, activation=activation, biases=biases)

    def _attention(
        self, q: NodeId, k: NodeId | None, v: NodeId | None, options: dict[str, Any], view: Any
    ) -> NodeId:
        return self.g.attention(
            q, k, v, self.heads, self.kv_heads, cache=view, window=self.window, **options
        )


def head_dim_of(settings: Settings, sliding: bool = False) -> int:
    suffix = "_swa" if sliding and settings.get("attention.key_length_swa") else ""
    if settings.get(f"attention.key_length{suffix}") is None:
        size = max(settings.count("embedding_length") // settings.count("attention.head_count"), 1)
    else:
        size = settings.count(f"attention.key_length{suffix}")
    settings.insist(f"attention.value_length{suffix}", size, "a value size other than the key size")
    return size
