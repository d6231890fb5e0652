"""The parts of recurrent layers, whose state does not grow with the context.

A layer starts with a `CausalConv`, which checks the positions and the slots for all of it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from trueno.graph.cache import PADDING
from trueno.graph.op import Array, Op
from trueno.graph.ops.sequences import check_sequences, runs_of
from trueno.graph.rules import check_range, floats, integers, out_of_range, require
from trueno.graph.value import Result, Spec

T = TypeVar("T")


class Stateful(Op, abstract=True):
    """Its inputs are its `tensors`, whose last is the state, and then the places of the rows."""

    tensors: ClassVar[tuple[str, ...]]

    @property
    def writes(self) -> tuple[int, ...]:
        return (len(self.tensors) - 1,)

    @property
    def position_fault(self) -> str:
        return f"{self.label}: a sequence's positions must be consecutive, then -1, but one is"

    @property
    def slot_fault(self) -> str:
        return f"{self.label}: slot"

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        """`starts` is optional."""
        return dict(zip((*self.tensors, "positions", "slots", "starts"), inputs, strict=False))

    def _checked(self, inputs: Sequence[Spec]) -> dict[str, Spec]:
        given = self.named(inputs)
        floats(*(given[name] for name in self.tensors))
        integers("slots", slots := given["slots"])
        listed = slots.shape[:1] if slots.shape[1:] == (2,) else slots.shape
        is_one = listed == (1,) and "starts" not in given
        x, by = given[self.tensors[0]], f"slots of shape {slots.shape}"
        check_sequences(x, given["positions"], () if is_one else listed, given.get("starts"), by)
        return given

    def _runs(self, given: dict[str, Array]) -> Iterator[tuple[Array, Array]]:
        """The rows of each sequence's tokens, and the state to change, as it is before them."""
        states, positions = given[self.tensors[-1]], given["positions"]
        slots = given["slots"].reshape(-1, slot_step(given["slots"].shape))
        runs = runs_of(self.label, len(positions), len(slots), given.get("starts"))
        for rows, source, slot in zip(runs, slots[:, 0], slots[:, -1], strict=True):
            if (run := self._without_padding(rows, positions[rows])).size:
                check_range(self.slot_fault, np.array([source, slot]), len(states))
                states[slot] = 0 if positions[run[0]] == 0 else states[source]
                yield run, states[slot]

    def _without_padding(self, rows: Array, positions: Array) -> Any:
        tokens = np.flatnonzero(positions >= 0)
        expected = np.full_like(positions, PADDING)
        expected[: len(tokens)] = positions[tokens[:1]] + np.arange(len(tokens))
        if (wrong := positions[positions != expected]).size:
            raise out_of_range(self.position_fault, int(wrong[0]), None)
        return rows[tokens]


class CausalConv(Stateful):
    """Each channel of a token is a weighted sum of its own value and of those just before it."""

    silu: bool = False
    #: The method that it is a part of, which errors name.
    layer: str = "causal_conv"
    tensors = ("x", "weight", "history")
    arity = (5, 6)

    @property
    def label(self) -> str:
        return self.layer

    def rule(self, *inputs: Spec) -> Result:
        given = self._checked(inputs)
        rows, (_, past, channels) = given["x"].shape[0], given["history"].shape
        _check_shape("x", given["x"], (rows, channels))
        _check_shape("conv_weight", given["weight"], (channels, past + 1))
        return Result((rows, channels))

    def numpy(self, *inputs: Array) -> Any:
        given = self.named(inputs)
        x, taps = given["x"], given["weight"].T
        out = np.zeros_like(x)
        for run, history in self._runs(given):
            seen = np.concatenate([history, x[run]])
            history[:] = seen[len(run) :]
            out[run] = sum(tap * seen[i : i + len(run)] for i, tap in enumerate(taps))
        return out * _sigmoid(out) if self.silu else out


class Recurrence(Stateful, abstract=True):
    """Each head keeps a matrix, which decays, takes in a token's k and v, and is read by its q.

    A row of `mixed` has the heads of all three. `memory` is (slots, heads, key_dim, value_dim).
    """

    key_heads: int = 1
    #: Whether neighbouring value heads share a key head. Otherwise they take them in turn.
    grouped: bool = False
    #: The order of q, k and v in a row.
    order: ClassVar[str]

    def offsets(self, memory: Spec | Array) -> dict[str, int]:
        """Where q, k and v start in a row, and under "end" its length."""
        _, heads, key_dim, value_dim = memory.shape
        offsets = {"end": 0}
        for part in self.order:
            offsets[part] = offsets["end"]
            offsets["end"] += heads * value_dim if part == "v" else self.key_heads * key_dim
        return offsets

    def key_stride(self, heads: int) -> int:
        """Value head j uses the key head j // key_stride % key_heads."""
        return heads // self.key_heads if self.grouped else 1

    def rule(self, *inputs: Spec) -> Result:
        given = self._checked(inputs)
        (rows, held), (_, heads, _, value_dim) = given["mixed"].shape, given["memory"].shape
        require(
            self.key_heads > 0 and heads % self.key_heads == 0,
            f"the state's {heads} value heads cannot share {self.key_heads} key_heads evenly",
        )
        channels = self.offsets(given["memory"])["end"]
        require(
            held == channels,
            f"the heads of q, k and v make {channels} channels, but the state has {held}",
        )
        for name in self.tensors[1:-1]:
            _check_shape(name, given[name], (rows, heads) if name in ("a", "b") else (heads,))
        return Result((rows, heads * value_dim))

    def numpy(self, *inputs: Array) -> Any:
        given = self.named(inputs)
        mixed, offsets = given["mixed"], self.offsets(given["memory"])
        _, heads, key_dim, value_dim = given["memory"].shape
        key_heads = np.arange(heads) // self.key_stride(heads) % self.key_heads
        key_places = key_heads[:, None] * key_dim + np.arange(key_dim)
        q, k = mixed[:, offsets["q"] + key_places], mixed[:, offsets["k"] + key_places]
        v = mixed[:, offsets["v"] + np.arange(heads * value_dim).reshape(heads, value_dim)]
        steps = np.logaddexp(0, given["a"] + given["a_bias"])
        decays = np.exp(given["a_scale"] * steps)
        q, k, gates = self._prepared(q, k, steps, given)

        out = np.zeros_like(v)
        for run, state in self._runs(given):
            for row in run:
                state *= decays[row, :, None, None]
                change = self._news(state, k[row], v[row]) * gates[row, :, None]
                state += k[row, :, :, None] * change[:, None]
                out[row] = np.einsum("hk,hkv->hv", q[row], state)
        return out.reshape(len(mixed), -1)

    def _prepared(self, q: Array, k: Array, steps: Array, given: dict[str, Array]) -> Any:
        """q and k as they are used, and how much of each token a head takes in."""
        return q, k, steps

    def _news(self, state: Array, k: Array, v: Array) -> Any:
        return v


class SelectiveScan(Recurrence):
    """Mamba-2's rule. Its x, B and C are v, k and q."""

    tensors = ("mixed", "a", "a_bias", "a_scale", "memory")
    order = "vkq"
    arity = (7, 8)

    @property
    def label(self) -> str:
        return "mamba2"


class DeltaRule(Recurrence):
    """The gated delta rule: a head takes in only what it does not yet recall for the key."""

    tensors = ("mixed", "a", "b", "a_bias", "a_scale", "memory")
    order = "qkv"
    arity = (8, 9)

    @property
    def label(self) -> str:
        return "gated_delta"

    def _prepared(self, q: Array, k: Array, steps: Array, given: dict[str, Array]) -> Any:
        q, k = (x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        return q * q.shape[-1] ** -0.5, k, _sigmoid(given["b"])

    def _news(self, state: Array, k: Array, v: Array) -> Any:
        return v - np.einsum("hk,hkv->hv", k, state)


def slot_step(shape: tuple[int, ...]) -> int:
    """The entries of `slots` for each sequence. It reads the first slot, and writes the last."""
    return 2 if len(shape) == 2 else 1


def _check_shape(name: str, given: Spec, shape: tuple[int, ...]) -> None:
    require(given.shape == shape, f"{name} has shape {given.shape}, not {shape}")


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))
