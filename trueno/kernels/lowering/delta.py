"""Gated delta layers."""

from collections.abc import Mapping

from trueno.core.numbers import ceil_div, round_up
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.delta import POSITION_FAULT, SLOT_FAULT, GatedDelta, slot_step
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
        return {GatedDelta: self._gated_delta}

    def _gated_delta(self, node: TensorNode, out: Buffer, *inputs: Buffer) -> None:
        recorder, given = self.recorder, node.operation.named(inputs)
        (rows, channels), (slots, heads, key_dim, value_dim) = (
            given["x"].shape,
            given["memory"].shape,
        )
        step = slot_step(given["slots"].shape)
        sequences = Sequences(rows, given["slots"].size // step, given.get("starts"))
        mixed = recorder.scratch((rows, channels))
        given |= sequences.buffers(recorder)
        params = sequences.params(recorder, "gated_delta") | {
            "channels": channels,
            "key_heads": node.operation.key_heads,
            "value_dim": value_dim,
            "slot_count": slots,
            "slot_step": step,
            "slot_check": recorder.check(SLOT_FAULT, slots),
            "position_check": recorder.check(POSITION_FAULT, None),
        }
        taps = given["weight"].shape[1]
        recorder.launch(
            Shader.of("delta_convolve", 64, TAPS=taps, TOKENS=_CONVOLVED_TOKENS),
            sequences.tiles(1, _CONVOLVED_TOKENS) * ceil_div(channels, 64),
            given | {"out": mixed},
            params,
            nbytes=2 * mixed.nbytes + given["weight"].nbytes,
        )

        quads, most_values = key_dim // 4, tiles_of(recorder.device).attention_slice
        lanes = next(n for n in range(ceil_div(key_dim, most_values), quads + 1) if quads % n == 0)
        # Each workgroup stages q and k, so it takes as many columns as 128 threads can.
        columns = min(max(32, 128 // lanes), _MAX_THREADS // lanes, round_up(value_dim, 32))
        is_decoding = sequences.starts is None and sequences.count == rows
        chunk = 1 if is_decoding else self._chunk(key_dim, lanes, columns * lanes)
        state_bytes = sequences.count * given["memory"].nbytes // slots
        recorder.launch(
            Shader.of(
                "delta", columns * lanes, HEADS=heads, KEY_DIM=key_dim, LANES=lanes, CHUNK=chunk
            ),
            (sequences.count + 1) * heads * ceil_div(value_dim, columns),
            given | {"mixed": mixed, "out": out},
            params,
            iterations=rows + ceil_div(1 if is_decoding else rows, chunk) * 8 * (quads + 2),
            nbytes=mixed.nbytes + out.nbytes + 2 * state_bytes,
        )

    def _chunk(self, key_dim: int, lanes: int, threads: int) -> int:
        """Shared memory holds each token's q, k and overlaps, and each thread's projections."""
        token_bytes = 8 * (key_dim + threads) + 128
        # The loops over a chunk are unrolled, so a thread with more rows takes fewer tokens.
        most = min(self.recorder.limits.shared_bytes // token_bytes, 512 * lanes // key_dim)
        return next((count for count in (8, 4) if count <= most), 2)
