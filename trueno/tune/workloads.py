"""The work that `trueno tune` times for each tile parameter, in the shapes of a 1.5B model."""

from collections.abc import Callable
from dataclasses import dataclass

from trueno.batch import BufferId
from trueno.check.case import EXACT, ROTATED
from trueno.check.random_batch import RandomBatch
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of


@dataclass(frozen=True)
class Sizes:
    width: int = 1536
    ffn_width: int = 8960
    vocabulary: int = 65_536
    context: int = 8192
    #: Layers with weights of their own. Eight outgrow the caches of today's GPUs.
    layers: int = 8

    @staticmethod
    def of(device: Device) -> "Sizes":
        if executor_of(device).limits.is_emulated:
            return Sizes(768, 2048, 49_152, 4096, layers=2)
        return Sizes()


@dataclass(frozen=True)
class Workload:
    """The results of its first layer come first, and do not depend on how many follow."""

    build: Callable[[RandomBatch, Sizes], list[BufferId]]
    tolerance: float = EXACT


def _feed_forward(*token_counts: int) -> Workload:
    """Each product has its own input, since a chain would round and so loosen the check."""

    def build(b: RandomBatch, sizes: Sizes) -> list[BufferId]:
        narrow, wide = sizes.width, sizes.ffn_width
        matrices = ("q4_k", wide, narrow), ("q4_k", wide, narrow), ("q6_k", narrow, wide)
        rotations = [b.rotation(*matrix, sizes.layers) for matrix in matrices]
        outputs = []
        for layer in zip(*rotations, strict=True):
            gate, up, down = map(b.import_buffer, layer)
            for tokens in token_counts:
                x = b.activations(tokens, narrow, normed=True)
                outputs.append(b.swiglu(b.mul_mat(x, gate), b.mul_mat(x, up)))
                y = b.mul_mat(b.activations(tokens, wide), down)
                outputs.append(b.add(b.normal(tokens, narrow), y))
        return outputs

    return Workload(build)


def _whole_step(b: RandomBatch, sizes: Sizes) -> list[BufferId]:
    """With the output matrix, whose many rows are what a limit on workgroups is for."""
    x = b.activations(1, sizes.width, normed=True)
    return [
        b.mul_mat(x, b.weights("q6_k", sizes.vocabulary, sizes.width)),
        *_DECODE.build(b, sizes),
    ]


def _convolutions(b: RandomBatch, sizes: Sizes) -> list[BufferId]:
    """A dense one and a depthwise one, as in the middle of an image network."""
    channels = sizes.width // 8
    x = b.normal(1, channels, 28, 28)
    return [
        b.conv(x, b.normal(channels, channels // groups, 3, 3), padding=1, groups=groups)
        for groups in (1, channels)
    ]


def _long_context(b: RandomBatch, sizes: Sizes) -> list[BufferId]:
    heads, kv_heads, head_dim, outputs = 12, 2, 128, []
    for _ in range(sizes.layers):
        cache = b.used_cache(sizes.context, kv_heads, head_dim)
        for position in (sizes.context // 8, sizes.context - 1):
            q, k, v = b.heads(1, (heads, kv_heads, kv_heads), head_dim)
            view = cache.at(b.integers([position]))
            outputs.append(b.attention(q, k, v, heads, kv_heads, cache=view))
    return outputs


def _encoder_attention(b: RandomBatch, sizes: Sizes) -> list[BufferId]:
    inputs = (b.heads(sizes.context // 8, [4] * 3, 64) for _ in range(sizes.layers))
    return [b.attention(q, k, v, heads=4, causal=False) for q, k, v in inputs]


_DECODE = _feed_forward(1)
_BY_PREFIX = {
    "gemv_groups": Workload(_whole_step),
    "inline_tokens": _feed_forward(1, 2),
    "gemm_from": _feed_forward(16, 48),
    "tensor_cores": _feed_forward(128),
    "gemm_": _feed_forward(128),
    "attention_slice": Workload(_encoder_attention),
    "int8_dot": _feed_forward(8, 128),
    "matmul_": Workload(_convolutions),
    "attention_": Workload(_long_context, ROTATED),
}


def workload_for(parameter: str) -> Workload:
    return next((w for prefix, w in _BY_PREFIX.items() if parameter.startswith(prefix)), _DECODE)
