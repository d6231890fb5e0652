"""The methods for attention."""

from trueno.core.errors import InvalidTypeError, InvalidValueError
from trueno.graph.cache import CacheView, StateView
from trueno.graph.methods.base import Builder, Id, graph_of, queue
from trueno.graph.ops.attention import Attention, Rope
from trueno.graph.ops.delta import GatedDelta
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
        """
        if (k is None) != (v is None) or (k is None and cache is None):
            raise InvalidValueError("attention: pass both k and v, or neither and a cache")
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
    ) -> Id:
        """A gated delta layer, from (tokens, channels) to (tokens, value_heads * value_dim).

        A causal convolution of x by `conv_weight` (channels, taps), then SiLU, gives the heads of
        q, k and v. Those of q and k are scaled to length 1, and value head j uses key head
        j % key_heads. `a` and `b` are (tokens, value_heads). For each token and value head:

            S *= exp(a_scale * softplus(a + a_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            out = q @ S / sqrt(key_dim)

        `state`, from `RecurrentState.at`, keeps S and the last inputs of each sequence.
        """
        if not isinstance(state, StateView):
            raise InvalidTypeError(
                f"gated_delta: state is {state!r}; pass RecurrentState.at(positions)"
            )
        kept = self._handles(
            state.history, state.memory, state.positions, state.slots, state.starts
        )
        return queue(self, GatedDelta(key_heads), x, a, b, conv_weight, a_bias, a_scale, *kept)

    def _handles(self, *parts: Value | Resident | None) -> list[object]:
        present = (x for x in parts if x is not None)
        return [graph_of(self).constant(x) if isinstance(x, Resident) else x for x in present]
