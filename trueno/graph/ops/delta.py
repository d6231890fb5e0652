"""Gated delta layers: linear attention, whose state does not grow with the context."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from trueno.graph.cache import PADDING
from trueno.graph.op import Array, Op
from trueno.graph.ops.sequences import check_sequences, runs_of
from trueno.graph.rules import check_range, floats, integers, out_of_range, require
from trueno.graph.value import Result, Spec

POSITION_FAULT = "gated_delta: a sequence's positions must be consecutive, then -1, but one is"
SLOT_FAULT = "gated_delta: slot"

T = TypeVar("T")


class GatedDelta(Op):
    """A causal convolution and SiLU, whose result is q, k and v, and then the gated delta rule."""

    key_heads: int = 1
    arity = (10, 11)

    @property
    def writes(self) -> tuple[int, ...]:
        return 6, 7

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        tensors = ("x", "a", "b", "weight", "a_bias", "a_scale", "history", "memory")
        return dict(zip((*tensors, "positions", "slots", "starts"), inputs, strict=False))

    def rule(
        self,
        x: Spec,
        a: Spec,
        b: Spec,
        conv_weight: Spec,
        a_bias: Spec,
        a_scale: Spec,
        history: Spec,
        memory: Spec,
        positions: Spec,
        slots: Spec,
        starts: Spec | None = None,
    ) -> Result:
        floats(x, a, b, conv_weight, a_bias, a_scale)
        integers("slots", slots)
        listed = slots.shape[:1] if slots.shape[1:] == (2,) else slots.shape
        is_one, by = listed == (1,) and starts is None, f"slots of shape {slots.shape}"
        check_sequences(x, positions, () if is_one else listed, starts, by)
        (_, past, held), (_, heads, key_dim, value_dim) = history.shape, memory.shape
        require(
            self.key_heads > 0 and heads % self.key_heads == 0,
            f"the state's {heads} value heads cannot share {self.key_heads} key_heads evenly",
        )
        rows, channels = x.shape[0], 2 * self.key_heads * key_dim + heads * value_dim
        require(
            held == channels,
            f"the heads of q, k and v make {channels} channels, but the state has {held}",
        )
        for name, given, shape in (
            ("x", x, (rows, channels)),
            ("a", a, (rows, heads)),
            ("b", b, (rows, heads)),
            ("conv_weight", conv_weight, (channels, past + 1)),
            ("a_bias", a_bias, (heads,)),
            ("a_scale", a_scale, (heads,)),
        ):
            require(given.shape == shape, f"{name} has shape {given.shape}, not {shape}")
        return Result((rows, heads * value_dim))

    def numpy(
        self,
        x: Array,
        a: Array,
        b: Array,
        conv_weight: Array,
        a_bias: Array,
        a_scale: Array,
        history: Array,
        memory: Array,
        positions: Array,
        slots: Array,
        starts: Array | None = None,
    ) -> Any:
        _, heads, _, value_dim = memory.shape
        out = np.zeros((len(x), heads * value_dim), x.dtype)
        decays, gates = np.exp(a_scale * np.logaddexp(0, a + a_bias)), _sigmoid(b)
        slots = slots.reshape(-1, slot_step(slots.shape))
        runs = runs_of("gated_delta", len(x), len(slots), starts)
        for rows, source, slot in zip(runs, slots[:, 0], slots[:, -1], strict=True):
            if not (run := _without_padding(rows, positions[rows])).size:
                continue
            check_range(SLOT_FAULT, np.array([source, slot]), len(memory))
            if positions[run[0]] == 0:
                history[slot] = memory[slot] = 0
            else:
                history[slot], memory[slot] = history[source], memory[source]
            inputs = np.concatenate([history[slot], x[run]])
            history[slot] = inputs[len(run) :]
            mixed = sum(tap * inputs[i : i + len(run)] for i, tap in enumerate(conv_weight.T))
            for row, token in zip(run, mixed * _sigmoid(mixed), strict=True):
                out[row] = self._step(memory[slot], token, decays[row], gates[row])
        return out

    def _step(self, state: Array, token: Array, decay: Array, gate: Array) -> Any:
        heads, key_dim, _ = state.shape
        keys, v = np.split(token, [2 * self.key_heads * key_dim])
        keys = keys.reshape(2, -1, key_dim)[:, np.arange(heads) % self.key_heads, None]
        q, k = keys / np.sqrt(np.square(keys).sum(-1, keepdims=True) + 1e-6)
        state *= decay[:, None, None]
        state += k.swapaxes(1, 2) * ((v.reshape(heads, 1, -1) - k @ state) * gate[:, None, None])
        return (q @ state).reshape(-1) * key_dim**-0.5


def slot_step(shape: tuple[int, ...]) -> int:
    """The entries of `slots` for each sequence. It reads the first slot, and writes the last."""
    return 2 if len(shape) == 2 else 1


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _without_padding(rows: Array, positions: Array) -> Any:
    tokens = np.flatnonzero(positions >= 0)
    expected = np.full_like(positions, PADDING)
    expected[: len(tokens)] = positions[tokens[:1]] + np.arange(len(tokens))
    if (wrong := positions[positions != expected]).size:
        raise out_of_range(POSITION_FAULT, int(wrong[0]), None)
    return rows[tokens]
