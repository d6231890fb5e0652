"""Reads a model's sizes and RoPE settings, and refuses a model that trueno would get wrong."""

import math
from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.llm.files.gguf_file import GgufFile
from trueno.llm.files.reading import Settings, blaming, quoted
from trueno.llm.models.architecture import ROPE_STYLES, ModelShape, RopeStyle, check_architecture

DEFAULT_ROPE_BASE = 10_000.0

# YaRN keeps the pairs that turn this often within the original context, and fully slows those
# that turn this seldom.
YARN_FAST_TURNS, YARN_SLOW_TURNS = 32, 1


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(ModelShape):
    """All that the forward pass needs besides the tensors.

    Pair `i` of a head turns by `rope_frequencies[i]` radians per position, every kind of scaling
    included, and its cosine and sine are multiplied by `rope_magnitude`.
    """

    norm_eps: float
    rope_style: RopeStyle
    rope_frequencies: tuple[float, ...] = field(repr=False)
    rope_magnitude: float


def read_hyperparameters(file: GgufFile) -> Hyperparameters:
    """Describe the model in `file`, having checked the name and shape of each of its tensors."""
    with blaming(file.path):
        if "general.architecture" not in file.metadata:
            raise InvalidValueError("general.architecture is missing")
        architecture = check_architecture(file.metadata["general.architecture"])
        settings = Settings(file.metadata, f"{architecture}.")
        shape = _read_shape(file, architecture, settings)
        _refuse_variants(settings, shape)
        shape.check_tensors({name: tensor.shape for name, tensor in file.tensors.items()})
        frequencies, magnitude = _read_rope(file, settings, shape)
        return Hyperparameters(
            **asdict(shape),
            norm_eps=settings.number("attention.layer_norm_rms_epsilon"),
            rope_style=ROPE_STYLES[architecture],
            rope_frequencies=tuple(frequencies.tolist()),
            rope_magnitude=magnitude,
        )


def _read_shape(file: GgufFile, architecture: str, settings: Settings) -> ModelShape:
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise InvalidValueError("tensor token_embd.weight is missing or is not a matrix")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    return ModelShape(
        architecture=architecture,
        layers=settings.count("block_count"),
        width=width,
        ffn_width=settings.count("feed_forward_length"),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_dim=settings.count("attention.key_length", max(width // heads, 1)),
        vocab_size=embedding.shape[0],
        trained_context=settings.count("context_length"),
    )


def _refuse_variants(settings: Settings, shape: ModelShape) -> None:
    for key, supported, variant in (
        ("expert_count", 0, "a mixture of experts"),
        ("attention.causal", True, "bidirectional attention"),
        ("attention.value_length", shape.head_dim, "a value size other than the key size"),
        ("rope.dimension_count", shape.head_dim, "partial rotary embedding"),
        ("rope.scaling.yarn_beta_fast", YARN_FAST_TURNS, "a custom YaRN ramp"),
        ("rope.scaling.yarn_beta_slow", YARN_SLOW_TURNS, "a custom YaRN ramp"),
        ("rope.scaling.yarn_ext_factor", 1, "a custom YaRN ramp"),
        ("rope.scaling.yarn_attn_factor", 1, "a custom YaRN magnitude"),
        ("rope.scaling.yarn_log_multiplier", 0, "a custom YaRN magnitude"),
    ):
        settings.insist(key, supported, variant)


def rope_frequencies(base: float, head_dim: int) -> NDArray[np.float64]:
    """Radians per position for each pair of a head, before any scaling."""
    return np.power(base, -np.arange(0, head_dim, 2) / head_dim)


def yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _read_rope(
    file: GgufFile, settings: Settings, shape: ModelShape
) -> tuple[NDArray[np.float64], float]:
    base = settings.number("rope.freq_base", DEFAULT_ROPE_BASE, above=1)
    frequencies = rope_frequencies(base, shape.head_dim)
    if "rope_freqs.weight" in file.tensors:
        with np.errstate(invalid="ignore"):
            divisors = file.tensors["rope_freqs.weight"].dequantize()
        if (invalid := divisors[~(divisors > 0)]).size:
            raise InvalidValueError(f"rope_freqs.weight must be positive, but holds {invalid[0]}")
        frequencies /= divisors

    # Older files have only `scale_linear`. Zero stands for no scaling under either key.
    key = (
        "rope.scale_linear"
        if settings.get("rope.scaling.factor") is None
        else "rope.scaling.factor"
    )
    factor = 1.0 if settings.get(key, 0) == 0 else settings.number(key, above=1e-6)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    match settings.get("rope.scaling.type", "linear"):
        case "none":
            return frequencies, magnitude
        case "linear":
            return frequencies / factor, magnitude
        case "yarn":
            context = settings.count("rope.scaling.original_context_length", shape.trained_context)
            slowed = _yarn_ramp(base, shape.head_dim, context)
            return frequencies * (1 - slowed + slowed / factor), magnitude * yarn_magnitude(factor)
        case other:
            raise UnsupportedError(
                f"the RoPE scaling {quoted(other)} is not supported; trueno has linear and yarn"
            )


def _yarn_ramp(base: float, head_dim: int, context: int) -> NDArray[np.float64]:
    """How much of the scaling each pair takes, from 0 for the fastest to 1 for the slowest."""

    def pair_that_turns(turns: int) -> float:
        return head_dim / 2 * math.log(context / (turns * math.tau), base)

    first = float(max(math.floor(pair_that_turns(YARN_FAST_TURNS)), 0))
    last = float(min(math.ceil(pair_that_turns(YARN_SLOW_TURNS)), head_dim - 1))
    return np.clip((np.arange(head_dim // 2) - first) / max(last - first, 0.001), 0.0, 1.0)
