"""One block of a model, and the parts that it is written in. Each declares what it uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf.constants import ExpertGatingFuncType as Gating

from trueno.core.errors import InvalidValueError
from trueno.graph.cache import Rotary
from trueno.graph.handle import NodeId
from trueno.graph.ops.paged import remembered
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
        return size if size and size < self.trace.model.context else None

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
        return self.attend_in(self.cache(rope), q, k, v, **options)

    def attend_in(
        self, cache: Kv, q: NodeId, k: NodeId, v: NodeId | None, **options: Any
    ) -> NodeId:
        """The same, for a cache whose sizes are not those that the file gives the heads."""
        self.trace.widest = max(self.trace.widest, q.shape[-1])
        shape = (q.shape[0], self.heads * (cache.value_dim or cache.head_dim))
        return self.keep(
            cache, shape, partial(self._attention, q, k, v, options, axes=cache.rotary.axes)
        )

    def cache(self, rope: Rotary | None) -> Kv:
        return Kv(self.kv_heads, self.head_dim, rope or Rotary(()), self.window)

    def attend_shared(self, q: NodeId, owner: int, **options: Any) -> NodeId:
        """Attention over the cache of the layer `owner`. Files may keep K and V all the same."""
        self.ignore("attn_k", "attn_v")
        return self.keep(SharedKv(owner), q.shape, partial(self._attention, q, None, None, options))

    def recall(self, x: NodeId, wanted: NodeId) -> NodeId:
        """Keep each token's row of x. The result has its sequence's at the positions `wanted`."""
        state = Kv(1, x.shape[-1], Rotary(()), latent=True, is_plain=True)
        return self.keep(state, (*wanted.shape, x.shape[-1]), partial(remembered, x, wanted))

    def keep(self, state: LayerState, shape: Shape, op: Callable[[Any], NodeId]) -> NodeId:
        """Declare what this layer remembers. `op` takes a view of it, and gives that `shape`."""
        self.trace.states.append(state)
        self.trace.state_layers.append(self.number)
        if self.trace.buffers is None:
            return self.g.add_leaf(shape)
        return op(self.trace.views[len(self.trace.states) - 1])

    def output(self, attended: NodeId) -> NodeId:
        return self.linear(attended, "attn_output", self.width)

    def gate_heads(self, attended: NodeId, gates: NodeId) -> NodeId:
        """`gates` has a factor for each head, or for each of their values."""
        parts = attended.reshape(*gates.shape, -1)
        return self.g.reshape(parts * gates[..., None], attended.shape)

    def mlp(self, h: NodeId, gelu: bool = False, fused: bool = False) -> NodeId:
        """down(silu(gate(h)) * up(h)). A `fused` file has the gate's rows in front of up's."""
        size = self.settings.count("feed_forward_length")
        if fused:
            gate, up = self.linears(h, "ffn_up", [size, size])
        else:
            gate, up = self.linear(h, "ffn_gate", size), self.linear(h, "ffn_up", size)
        hidden = self.g.gelu(gate, "tanh") * up if gelu else self.g.swiglu(gate, up)
        return self.linear(hidden, "ffn_down", self.width)

    def feed_forward(self, h: NodeId, normalize: bool = True) -> NodeId:
        """An MLP in a dense layer. In the others a mixture, and the shared expert if it has one."""
        if self.is_dense:
            return self.mlp(h)
        routed = self.mixture(h, normalize=normalize)
        return self.g.add(routed, self.shared_expert(h)) if self.shared_size else routed

    @property
    def is_dense(self) -> bool:
        is_leading = self.number < self.settings.count_or_zero("leading_dense_block_count")
        return not self.expert_count or is_leading or self.has("ffn_up.weight")

    @property
    def expert_size(self) -> int:
        usual = self.settings.get("feed_forward_length")
        return self.settings.count("expert_feed_forward_length", usual)

    @property
    def shared_size(self) -> int:
        size = self.settings.count_or_zero("expert_shared_feed_forward_length")
        return size or self.settings.count_or_zero("expert_shared_count") * self.expert_size

    def shared_expert(self, h: NodeId) -> NodeId:
        """The MLP that every token uses beside those that the router chooses."""
        gate = self.linear(h, "ffn_gate_shexp", self.shared_size)
        up = self.linear(h, "ffn_up_shexp", self.shared_size)
        return self.linear(self.g.swiglu(gate, up), "ffn_down_shexp", self.width)

    def mixture(self, h: NodeId, activation: str = "silu", normalize: bool = True) -> NodeId:
        """The weighted sum of the MLPs that a router chooses for each token."""
        logits = self.linear(h, "ffn_gate_inp", self.settings.count("expert_count"))
        return self.experts(h, *self.route(logits, normalize), activation)

    def route(self, logits: NodeId, normalize: bool = True) -> tuple[NodeId, NodeId]:
        """The ids of each token's experts, and their weights. The file may overrule `normalize`."""
        settings, bias = self.settings, None
        if self.has("exp_probs_b.bias"):
            bias = self.tensor("exp_probs_b.bias", self.expert_count)
        # Some files name no function. Every family that has a bias takes the sigmoid.
        usual = Gating.SOFTMAX if bias is None else Gating.SIGMOID
        function = settings.count_or_zero("expert_gating_func") or usual
        if function not in (Gating.SOFTMAX, Gating.SIGMOID):
            settings.refuse(f"the experts' gating function {function} is not supported")
        groups = settings.count_or_zero("expert_group_count") or 1
        if groups > 1 and function != Gating.SIGMOID:
            settings.refuse("groups of experts are supported only with sigmoid scores")
        return self.g.route(
            capped(logits, settings.number_or_none("router_logit_softcapping")),
            settings.count("expert_used_count"),
            normalize=bool(settings.get("expert_weights_norm", normalize)),
            score="sigmoid" if function == Gating.SIGMOID else "softmax",
            bias=bias,
            groups=groups,
            groups_used=settings.count_or_zero("expert_group_used_count") or groups,
            scale=settings.number_or_none("expert_weights_scale") or 1.0,
        )

    def experts(self, h: NodeId, ids: NodeId, weights: NodeId, activation: str) -> NodeId:
        """With the activation "relu2" they have no gate, and square the ReLU of `up`."""
        count, used, size, width = self.expert_count, ids.shape[-1], self.expert_size, h.shape[-1]
        self.allow_merged("ffn_gate_up_exps", ffn_gate_exps=size, ffn_up_exps=size)

        def stacked(name: str, rows: int, *columns: int) -> NodeId:
            return self.parts(name, [rows], *columns, stack=(count,))[0]

        names = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"]
        if activation == "relu2":
            names[0], activation = names[1], "relu"
        gate, up = (stacked(f"{name}.weight", size, width) for name in names[:2])
        down = stacked("ffn_down_exps.weight", width, size)
        biases = None
        if activation == "gpt_oss":
            biases = (
                stacked("ffn_gate_exps.bias", size),
                stacked("ffn_up_exps.bias", size),
                stacked("ffn_down_exps.bias", width),
            )
        self.trace.products += 3 * used * size * width
        self.trace.expert_products += 3 * used * size * width
        self.trace.widest = max(self.trace.widest, used * max(size, width))
        if biases:
            return self.g.experts(
                h, ids, weights, gate, up, down, activation=activation, biases=biases
            )

        gate_factors, up_factors, down_factors = (self.factors(name, count) for name in names)
        for factors in (up_factors, down_factors):
            weights = weights if factors is None else weights * factors[ids]
        if gate_factors is None:
            return self.g.experts(h, ids, weights, gate, up, down, activation=activation)
        # This factor acts inside the activation, so each choice gets a scaled row of its own.
        rows = (h[:, None] * gate_factors[ids][..., None]).reshape(-1, width)
        choices = ids.reshape(-1, 1), (weights / gate_factors[ids]).reshape(-1, 1)
        each = self.g.experts(rows, *choices, gate, up, down, activation=activation)
        summed: NodeId = each.reshape(-1, used, width).sum(axis=1)
        return summed

    def _attention(
        self,
        q: NodeId,
        k: NodeId | None,
        v: NodeId | None,
        options: dict[str, Any],
        view: Any,
        axes: tuple[int, ...] = (),
    ) -> NodeId:
        if pictures := self.trace.pictures:
            view = view.placed(pictures.places, axes, pictures.are_seen_whole(self.sliding))
        kv_heads = view.settings.kv_heads
        return self.g.attention(
            q, k, v, self.heads, kv_heads, cache=view, window=self.window, **options
        )


def capped(x: NodeId, cap: float | None) -> NodeId:
    return np.tanh(x / cap) * cap if cap else x


def head_dim_of(settings: Settings, sliding: bool = False) -> int:
    suffix = "_swa" if sliding and settings.get("attention.key_length_swa") else ""
    if settings.get(f"attention.key_length{suffix}") is None:
        size = max(settings.count("embedding_length") // settings.count("attention.head_count"), 1)
    else:
        size = settings.count(f"attention.key_length{suffix}")
    settings.insist(f"attention.value_length{suffix}", size, "a value size other than the key size")
    return size
