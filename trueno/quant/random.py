"""Random weights in every format, for checks and benchmarks.

Any bits make a valid quantized block, apart from its scales. So blocks are drawn directly,
which reaches every code of every field and is far quicker than quantizing.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trueno.core.errors import InvalidValueError
from trueno.quant.array import QuantizedArray
from trueno.quant.described import DESCRIBED
from trueno.quant.formats import WeightFormat, weight_format
from trueno.quant.host import as_shape
from trueno.quant.quantize import quantize

# The byte offset of a block's scale, then of its minimum if it has one. All are f16 but MXFP4's.
_SCALES = {
    **dict.fromkeys(("mxfp4", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), (0,)),
    **dict.fromkeys(("q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs"), (0,)),
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2)),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q6_k": (208,),
}


def random_weights(
    rng: np.random.Generator, dtype: str, shape: Iterable[int], std: float = 1.0
) -> QuantizedArray:
    """Weights whose values have a mean near zero and a standard deviation near `std`."""
    form, sizes = weight_format(dtype), as_shape(shape)
    if not 0 <= std <= 1000:
        raise InvalidValueError(f"std must be between 0 and 1000, not {std}")
    if not form.is_quantized:
        return quantize(rng.standard_normal(sizes, np.float32) * np.float32(std), form.name)

    count = form.nbytes(sizes) // form.block_bytes
    gains = rng.uniform(0.6 * std, 1.35 * std, (count, 1))  # Their mean square is std².
    if not _has_minimum(form):
        # These formats have more levels below zero than above; a random sign evens that out.
        gains *= rng.choice((-1, 1), (count, 1))
    blocks = _random_blocks(rng, form, count, gains * _unit_fields(form))
    return QuantizedArray.from_bytes(blocks, form.name, sizes)


def _has_minimum(form: WeightFormat) -> bool:
    return len(_SCALES.get(form.name, ())) == 2


def _random_blocks(
    rng: np.random.Generator, form: WeightFormat, count: int, fields: ArrayLike
) -> NDArray[np.uint8]:
    size = count * form.block_bytes
    words = rng.integers(0, 2**64, -(-size // 8), np.uint64)
    blocks = words.view(np.uint8)[:size].reshape(count, form.block_bytes)
    if form.name == "mxfp4":
        blocks[:, :1] = _exponents(rng, np.broadcast_to(fields, (count, 1)))
    elif form.name in DESCRIBED:
        DESCRIBED[form.name].set_scales(blocks, np.broadcast_to(fields, (count, 1)))
    else:
        blocks.view("<f2")[:, [offset // 2 for offset in _SCALES[form.name]]] = fields
    return blocks


def _exponents(rng: np.random.Generator, scales: NDArray[np.float64]) -> NDArray[np.float64]:
    """MXFP4's scales are 2^(e - 128). Rounding up or down by chance keeps the mean square."""
    sizes = np.maximum(np.abs(scales), 2.0**-128)
    below = np.floor(np.log2(sizes))
    rounds_up = 3 * rng.random(sizes.shape) < np.square(sizes / 2**below) - 1
    return np.asarray(128 + below + rounds_up)


@cache
def _unit_fields(form: WeightFormat) -> NDArray[np.float64]:
    """The scales that give random blocks a mean square of one, measured on a sample."""
    count = (1 << 16) // form.block_size

    def sample(fields: ArrayLike) -> NDArray[np.float32]:
        blocks = _random_blocks(np.random.default_rng(0), form, count, fields)
        return QuantizedArray.from_bytes(blocks, form.name, (count, form.block_size)).dequantize()

    fields = np.ones(1 + _has_minimum(form))
    if _has_minimum(form):
        fields[1] = -sample((1, 0)).mean() / sample((0, 1)).mean()
    return fields / float(np.sqrt(np.square(sample(fields)).mean()))
