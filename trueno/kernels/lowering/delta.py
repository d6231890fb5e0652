"""Recurrent layers: their convolution, and the rule of their heads."""

from collections.abc import Mapping, Sequence

from trueno.core.numbers import ceil_div, round_up
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.delta import CausalConv, DeltaRule, Recurrence, Stateful, slot_step
from trueno.kernels.lowering.part import Lower, Part
from trueno.kernels.lowering.sequences import Sequences
from trueno.kernels.templates import Shader
from trueno.kernels.tiles import tiles_of
from trueno.runtime.buffer import Buffer

# Only a run's first thread reads the history, so this is at least the most taps.
_CONVOLVED_TOKENS = 8
_MAX_THREADS = 256


class DeltaLowering(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {CausalConv: self._convolve, Recurrence: self._recur}

    def _places(
        self, op: Stateful, inputs: Sequence[Buffer]
    ) -> tuple[Sequences, dict[str, Buffer], dict[str, int]]:
        """The buffers and the parameters with which a kernel finds each sequence's run."""
        recorder, given = self.recorder, op.named(inputs)
        step, slots = slot_step(given["slots"].shape), given[op.tensors[-1]].shape[0]
        rows = given["positions"].size
        sequences = Sequences(rows, given["slots"].size // step, given.get("starts"))
        params = sequences.params(recorder, op.label) | {
            "slot_count": slots,
            "slot_step": step,
            "slot_check": recorder.check(op.slot_fault, slots),
            "position_check": recorder.check(op.position_fault, None),
        }
        return sequences, given | sequences.buffers(recorder), params

    def _convolve(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        sequences, given, params = self._places(node.operation, inputs)
        (channels, taps), silu = given["weight"].shape, node.operation.silu
        # Only a run's first tile may reach back into the history, which it also replaces.
        tokens = max(_CONVOLVED_TOKENS, taps)
        self.recorder.launch(
            Shader.of("causal_conv", 64, TAPS=taps, TOKENS=tokens, SILU=silu),
            sequences.tiles(1, tokens) * ceil_div(channels, 64),
            given | {"out": out},
            params | {"channels": channels},
            nbytes=2 * out.nbytes + given["weight"].nbytes,
        )

    def _recur(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        recorder, op = self.recorder, node.operation
        sequences, given, params = self._places(op, inputs)
        rows, (slots, heads, key_dim, value_dim) = out.shape[0], given["memory"].shape
        offsets = op.offsets(given["memory"])
        params |= {f"{part}_offset": offsets[part] for part in "qkv"}
        params |= {"channels": offsets["end"], "value_dim": value_dim}
        params |= {"key_heads": op.key_heads, "key_stride": op.key_stride(heads)}

        quads, most_values = key_dim // 4, tiles_of(recorder.device).attention_slice
        lanes = next(n for n in range(ceil_div(key_dim, most_values), quads + 1) if quads % n == 0)
        # Each workgroup stages q and k, so it takes as many columns as 128 threads can.
        columns = min(max(32, 128 // lanes), _MAX_THREADS // lanes, round_up(value_dim, 32))
        is_decoding = sequences.starts is None and sequences.count == rows
        chunk = 1 if is_decoding else self._chunk(key_dim, lanes, columns * lanes)
        state_bytes = sequences.count * given["memory"].nbytes // slots
        recorder.launch(
            Shader.of(
                "delta",
                columns * lanes,
                HEADS=heads,
                KEY_DIM=key_dim,
                LANES=lanes,
                CHUNK=chunk,
                DELTA=isinstance(op, DeltaRule),
            ),
            (sequences.count + 1) * heads * ceil_div(value_dim, columns),
            given | {"out": out},
            params,
            iterations=rows + ceil_div(1 if is_decoding else rows, chunk) * 8 * (quads + 2),
            nbytes=given["mixed"].nbytes + out.nbytes + 2 * state_bytes,
        )

    def _chunk(self, key_dim: int, lanes: int, threads: int) -> int:
        """Shared memory holds each token's q, k and overlaps, and each thread's projections."""
        token_bytes = 8 * (key_dim + threads) + 128
        # The loops over a chunk are unrolled, so a thread with more rows takes fewer tokens.
        most = min(self.recorder.limits.shared_bytes // token_bytes, 512 * lanes // key_dim)
        return next((count for count in (8, 4) if count <= most), 2)
