"""The methods for attention."""

import math
from typing import Any, cast

import numpy as np

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.core.numbers import ceil_div
from trueno.graph.cache import CacheView, StateView
from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.ops.activations import silu
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.ops.delta import CausalConv, DeltaRule, SelectiveScan
from trueno.graph.ops.elementwise import add
from trueno.graph.rules import require
from trueno.graph.value import Resident, Value


class AttentionMethods(Builder[Id]):
    def rope(
        self, x: Id, positions: Id, heads: int = 1, theta: float = 10000.0, style: str = "normal"
    ) -> Id:
        """Rotate each head of (..., tokens, heads * head_dim) by its token's position.

        "normal" pairs the values (2i, 2i + 1) of a head, and "neox" (i, i + head_dim / 2).
        """
        return queue(self, Rope(heads, theta, style), x, positions)

    def attention(
        self,
        q: Id,
        k: Id | None,
        v: Id | None,
        heads: int = 1,
        kv_heads: int | None = None,
        causal: bool = True,
        mask: Id | None = None,
        cache: CacheView | None = None,
        *,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Id | None = None,
    ) -> Id:
        """Scaled dot-product attention on (..., tokens, heads * head_dim).

        With `causal`, the queries are the last tokens of the keys' sequence, and each sees the
        last `window` keys up to its own. A score is `q . k * scale`, by default over
        sqrt(head_dim), and then `soft_cap * tanh(score / soft_cap)`. `mask` broadcasts to
        (..., heads, queries, keys): f32 is added to the scores, and bool or i32 hides keys where
        it is 0. `sinks` has one more score for each head, whose value is zero.

        `cache`, from `KvCache.at`, rotates q and k, stores k and v, and attends to what it holds
        up to each row's position. If k and v are None, it reads what an earlier op stored.
        With a latent cache, v is always None.

        The heads of v, and so of the result, may have another size than those of q and k.
        """
        if isinstance(cache, CacheView) and cache.settings.latent:
            require(v is None, "attention: a latent cache takes its values from k; pass v=None")
        elif (k is None) != (v is None) or (k is None and cache is None):
            raise InvalidValueError("attention: pass both k and v, or neither and a cache")
        if cache is None and k is not None and v is not None:
            q, k, scale = self._as_wide_as(v, q, k, heads, kv_heads or heads, scale)
        rest: list[object] = [mask]
        if cache is not None:
            if not isinstance(cache, CacheView):
                raise InvalidTypeError(f"attention: cache is {cache!r}; pass KvCache.at(positions)")
            if mask is not None:
                raise InvalidValueError("attention: with a cache there can be no mask")
            rest = self._handles(cache.words, cache.positions, cache.pages, cache.starts)
        options = (window, scale, soft_cap, k is not None, sinks is not None)
        operation = Attention(heads, kv_heads, causal, cache.settings if cache else None, *options)
        return queue(self, operation, q, *(x for x in (k, v, sinks, *rest) if x is not None))

    def gated_delta(
        self,
        x: Id,
        a: Id,
        b: Id,
        conv_weight: Id,
        a_bias: Id,
        a_scale: Id,
        *,
        key_heads: int,
        state: StateView,
        grouped: bool = False,
    ) -> Id:
        """A gated delta layer, from (tokens, channels) to (tokens, value_heads * value_dim).

        A causal convolution of x by `conv_weight` (channels, taps), then SiLU, gives the heads of
        q, k and v. Those of q and k are scaled to length 1, and value head j uses key head
        j % key_heads. If they are `grouped`, neighbours share one instead. `a` and `b` are
        (tokens, value_heads). For each token and value head:

            S *= exp(a_scale * softplus(a + a_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            out = q @ S / sqrt(key_dim)

        `state`, from `RecurrentState.at`, keeps S and the last inputs of each sequence.
        """
        history, memory, *places = self._state_handles("gated_delta", state)
        convolution = CausalConv(silu=True, layer="gated_delta")
        mixed = queue(self, convolution, x, conv_weight, history, *places)
        rule = DeltaRule(key_heads, bool(grouped))
        return queue(self, rule, mixed, a, b, a_bias, a_scale, memory, *places)

    def mamba2(
        self,
        x: Id,
        dt: Id,
        conv_weight: Id,
        conv_bias: Id | None,
        dt_bias: Id,
        a: Id,
        d: Id,
        *,
        groups: int,
        state: StateView,
    ) -> Id:
        """A Mamba-2 layer, from (tokens, channels) to (tokens, heads * head_dim).

        A causal convolution of x, then SiLU, gives the heads of v, and then the `groups` of B and
        of C, each of which serves a run of heads. `dt` is (tokens, heads). For each token and head:

            step = softplus(dt + dt_bias)
            S = S * exp(a * step) + outer(B, v * step)
            out = C @ S + d * v

        `state`, from `RecurrentState.at`, keeps S and the last inputs of each sequence.
        """
        history, memory, *places = self._state_handles("mamba2", state)
        mixed = queue(self, CausalConv(layer="mamba2"), x, conv_weight, history, *places)
        if conv_bias is not None:
            mixed = queue(self, add, mixed, conv_bias)
        mixed = queue(self, silu, mixed)
        rule = SelectiveScan(groups, grouped=True)
        recalled: Any = queue(self, rule, mixed, dt, dt_bias, a, memory, *places)
        (tokens, size), heads = recalled.shape, dt.shape[1]
        require(d.shape == (heads,), f"mamba2: d has shape {d.shape}, not ({heads},)")
        # The bias gave values to rows of padding, which must stay zeros.
        is_token = (places[0] >= 0)[:, None, None]
        v = cast(Any, mixed)[:, :size].reshape(tokens, heads, -1)
        skipped = np.where(is_token, v * cast(Any, d)[:, None], 0)
        result: Id = recalled + skipped.reshape(tokens, size)
        return result

    def causal_conv(self, x: Id, weight: Id, *, state: StateView) -> Id:
        """Each channel of (tokens, channels), convolved over time by its row of `weight`.

        `weight` is (channels, taps), and its last tap multiplies the token's own value. `state`,
        from `RecurrentState.at`, keeps the last inputs of each sequence.
        """
        _check_state("causal_conv", state)
        kept = self._handles(state.history, state.positions, state.slots, state.starts)
        return queue(self, CausalConv(), x, weight, *kept)

    def _as_wide_as(
        self, v: Id, q: Any, k: Any, heads: int, kv_heads: int, scale: float | None
    ) -> tuple[Id, Id, float | None]:
        """The kernels take no heads of v above those of k, so q and k get zeros to match."""
        graph = graph_of(self)
        q_size, k_size, v_size = (math.prod(graph.node(x).shape[-1:]) for x in (q, k, v))
        if not 0 < k_size < v_size:
            return q, k, scale
        # With k for v, the op's own rule refuses whatever else is wrong.
        Attention(heads, kv_heads).rule(*(graph.node(x) for x in (q, k, k)))
        head_dim = q_size // heads

        def widened(x: Any, count: int) -> Any:
            by_head = x.reshape(*x.shape[:-1], count, head_dim)
            zeros = [(0, 0)] * x.ndim + [(0, ceil_div(v_size, kv_heads) - head_dim)]
            wide = np.pad(by_head, zeros)
            return wide.reshape(*x.shape[:-1], count * wide.shape[-1])

        return widened(q, heads), widened(k, kv_heads), head_dim**-0.5 if scale is None else scale

    def _state_handles(self, layer: str, state: StateView) -> list[Any]:
        _check_state(layer, state)
        require(state.memory is not None, f"{layer}: the state was made without `memory`")
        return self._handles(
            state.history, state.memory, state.positions, state.slots, state.starts
        )

    def _handles(self, *parts: Value | Resident | None) -> list[object]:
        present = (x for x in parts if x is not None)
        return [graph_of(self).constant(x) if isinstance(x, Resident) else x for x in present]


def _check_state(layer: str, state: object) -> None:
    if not isinstance(state, StateView):
        raise InvalidTypeError(f"{layer}: state is {state!r}; pass RecurrentState.at(positions)")
