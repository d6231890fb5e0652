"""How fast an upload reorders weights on the host: `python -m benchmarks.repacking`."""

from functools import partial

import numpy as np

from trueno.bench.timing import seconds_of, warm_median
from trueno.quant.array import QuantizedArray
from trueno.quant.formats import FORMATS
from trueno.quant.layout import pack

#: The largest matrix of a layer of an 8B model.
_SHAPE = (14_336, 4096)


def main() -> None:
    noise = np.random.default_rng(0).integers(2**63, size=2**23).view(np.uint8)
    for name, form in FORMATS.items():
        if form.is_quantized:
            weights = QuantizedArray.from_bytes(noise[: form.nbytes(_SHAPE)], name, _SHAPE)
            seconds = warm_median(partial(seconds_of, partial(pack, weights)), 5)
            print(f"{name:8} {weights.nbytes / seconds / 1e9:5.2f} GB/s")


if __name__ == "__main__":
    main()
