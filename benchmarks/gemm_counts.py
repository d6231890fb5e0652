"""How well the CUDA GEMM would use three cards, from its plans and its machine code. Nothing runs.

The tests' tools are imported late, since only a checkout with the dev extra has them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import trueno
from trueno.backends.cuda.gemm import GemmBlock
from trueno.core.numbers import ceil_div
from trueno.runtime.driver import Launch


class Card(NamedTuple):
    architecture: int
    multiprocessors: int


CARDS = {"T4": Card(75, 40), "RTX 3090": Card(86, 82), "H100": Card(90, 132)}
MODELS = ("qwen2.5-1.5b", "llama-3-8b")
#: Each number of tiles of 32 tokens up to 512, at its fewest tokens and at its most.
TOKENS = (9, *(count for tiles in range(1, 16) for count in (32 * tiles, 32 * tiles + 1)), 512)


def counts(device: trueno.Device) -> Iterator[tuple[str, str, float, str]]:
    for name, card in CARDS.items():
        for model in MODELS:
            fill = min(wave_fill(gemms(device, card, model, tokens), card) for tokens in TOKENS)
            yield f"{model} on {name}, 9 to 512 tokens", "least fill of the GEMM's waves", fill, "x"
        few = gemms(device, card, "llama-3-8b", 16)
        in_flight = min(block_of(launch).bytes_in_flight for launch in few)
        yield f"llama-3-8b on {name}, 16 tokens", "weights in flight on an SM", in_flight, "bytes"


def gemms(device: trueno.Device, card: Card, model: str, tokens: int) -> list[Launch]:
    """Those of a layer."""
    from tests.backends.cuda.plans import planned
    from tests.support.plans import layer

    launches = planned(device, layer(device, model, tokens), *card)
    return [launch for launch in launches if launch.kernel.name == "gemm"]


def block_of(launch: Launch) -> GemmBlock:
    defines = dict(launch.kernel.defines)
    names = ("FORMAT", "ROWS", "TOKENS", "RESIDENT_BLOCKS", "STAGES")
    return GemmBlock(*(defines[name] for name in names))


def wave_fill(launches: list[Launch], card: Card) -> float:
    """The work of these launches, over what the card could do while their longest blocks run."""
    done = possible = 0
    for launch in launches:
        block, params = block_of(launch), launch.params
        wave = card.multiprocessors * block.resident
        whole_waves = ceil_div(params["whole_tiles"], wave)
        streamed_waves = ceil_div(launch.grid - params["whole_tiles"], wave)
        longest = whole_waves * params["steps"] + streamed_waves * params["span"]
        done += params["tiles"] * params["steps"] * block.rows * block.tokens
        possible += wave * longest * block.rows * block.tokens
    return done / possible
