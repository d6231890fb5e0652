"""Weight formats that are described once, for every backend.

A description gives the fields of GGUF's block, and says in the arithmetic of `core/expr.py` how a
*group* of 32 weights is read from them. The CPU's decoder, both GPUs' and the order in memory all
follow from that. The formats in `planes.py` and `codebook_planes.py` have hand-written decoders
instead, since most models use them, and their own order in memory saves instructions.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from trueno.core.expr import Expr, Number, call, literal, where

Bytes = NDArray[np.uint8]

#: The lowest bit of each of a word's four bytes.
EACH_BYTE = 0x01010101
#: Twice the values of E2M1, which makes them whole.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVES = (0, 1)


@dataclass(frozen=True)
class Load:
    """Item `index` of a field of the block, or of the codebook if there is no field."""

    field: str | None
    index: Expr
    item_bytes: int
    #: A symbol for each of the item's words.
    words: tuple[Expr, ...]


class Block:
    """What a decoder reads from. It only notes the loads, which each backend makes in its way."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = fields
        #: The number of the group within its block.
        self.group = Expr("symbol", "i32")
        self.loads: list[Load] = []

    def item(self, field: str, index: Number = 0) -> Expr:
        """`index` may depend only on `group`."""
        return self._load(field, index, struct.calcsize(self._fields[field][-1]))[0]

    def words(self, field: str, index: Number, count: int) -> tuple[Expr, ...]:
        """Run number `index`, if the field is cut into runs of 2 or 4 words."""
        return self._load(field, index, 4 * count)

    def codebook_word(self, index: Expr) -> Expr:
        return self._load(None, index, 4)[0]

    def _load(self, field: str | None, index: Number, item_bytes: int) -> tuple[Expr, ...]:
        place = index if isinstance(index, Expr) else literal(index, "i32")
        words = tuple(Expr("symbol", "i32") for _ in range(max(1, item_bytes // 4)))
        self.loads.append(Load(field, place, item_bytes, words))
        return words


@dataclass(frozen=True)
class Group:
    """Its weights are scale * (level - zero), with levels from 0 to `top`, which is below 128."""

    #: Eight words, with a level in each byte.
    words: Sequence[Expr]
    #: One for the group, or one for each half.
    scales: Sequence[Expr]
    zero: int
    top: int


@dataclass(frozen=True)
class Description:
    #: In the block's order, as `struct` spells them: H is 16 bits and I a word.
    fields: Mapping[str, str]
    decode: Callable[[Block], Group]
    #: Writes a scale into each of some blocks. Only random weights need it.
    set_scales: Callable[[Bytes, NDArray[Any]], None]
    codebook: Callable[[], Bytes] | None = None

    @cached_property
    def decoded(self) -> tuple[Block, Group]:
        block = Block(self.fields)
        return block, self.decode(block)

    @property
    def sizes(self) -> list[int]:
        return [struct.calcsize(items) for items in self.fields.values()]

    def place(self, field: str) -> tuple[int, int]:
        """The field's offset in a block, and its size."""
        number = list(self.fields).index(field)
        return sum(self.sizes[:number]), self.sizes[number]


def _bits(word: Expr, shift: Number, mask: int) -> Expr:
    return (word >> shift) & mask


def _from_half(word: Expr) -> Expr:
    """The float16 in the low 16 bits."""
    return call("from_half", word, dtype="f32")


def _looked_up(word: Expr, table: Sequence[int]) -> Expr:
    """Each byte, which is below 16, is replaced with that entry of `table`."""
    return call("look_up", word, *np.array(table, np.uint8).view("<i4").tolist())


def _half_at(offset: int) -> Callable[[Bytes, NDArray[Any]], None]:
    def set_scales(blocks: Bytes, scales: NDArray[Any]) -> None:
        blocks.view("<f2")[:, [offset // 2]] = scales

    return set_scales


@cache
def _iq1_codebook() -> Bytes:
    """A word for each row of eight. A nibble holds 0, 1 or 2, and the low ones come first."""
    form: Any = gguf.quants.IQ1_S
    form.init_grid()
    rows = (np.asarray(form.grid) + 1).astype(np.uint8).reshape(-1, 2, 4)
    return np.asarray(rows[:, 0] | (rows[:, 1] << 4)).ravel()


def _iq1_group(
    block: Block, tops: Sequence[Expr], lowered: Sequence[Expr], scales: Sequence[Expr]
) -> Group:
    """Eight weights are a row of -1, 0 and 1, all of which are raised or `lowered` by an eighth.

    So levels count eighths. A row's number has its low byte in "codes", and three bits in `tops`.
    """
    codes, words = block.item("codes", block.group), []
    for n in range(4):
        row = block.codebook_word(_bits(codes, 8 * n, 255) | (tops[n] << 8))
        raised = (1 - lowered[n]) * (2 * EACH_BYTE)
        words += [(_bits(row, 4 * half, 3 * EACH_BYTE) << 3) | raised for half in _HALVES]
    return Group(words, [scale * 0.125 for scale in scales], zero=9, top=18)


def _iq1_s(block: Block) -> Group:
    """A group's "rest" is four tops, three bits of scale, and whether it is lowered."""
    rest = block.item("rest", block.group)
    scale = _from_half(block.item("d")) * (2 * _bits(rest, 12, 7) + 1).to("f32")
    tops = [_bits(rest, 3 * n, 7) for n in range(4)]
    return _iq1_group(block, tops, [_bits(rest, 15, 1)] * 4, [scale])


def _iq1_m(block: Block) -> Group:
    """Each 16 bits of "scales" hold four scales of three bits, and then a nibble of d."""
    rest, (first, second) = block.item("rest", block.group), block.words("scales", 0, 2)
    nibbles = [_bits(word, shift, 15) for word in (first, second) for shift in (12, 28)]
    d = _from_half(nibbles[0] | (nibbles[1] << 4) | (nibbles[2] << 8) | (nibbles[3] << 12))
    own = where(block.group < 4, first, second) >> (8 * (block.group & 2) + 6 * (block.group & 1))
    scales = [d * (2 * _bits(own, 3 * half, 7) + 1).to("f32") for half in _HALVES]
    tops = [_bits(rest, 4 * n, 7) for n in range(4)]
    return _iq1_group(block, tops, [_bits(rest, 4 * n + 3, 1) for n in range(4)], scales)


def _set_iq1_m_scales(blocks: Bytes, scales: NDArray[Any]) -> None:
    nibbles = (scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4, dtype=np.uint16)) & 15
    stored = blocks.view("<u2")[:, -4:]
    stored[:] = (stored & 0x0FFF) | (nibbles << 12)


def _trits(word: Expr, power: Number) -> Expr:
    """A byte is a fraction of five digits in base 3. Times `power`, the wanted digit is first."""
    even, odd = ((_bits(word, shift, 0x00FF00FF) * power) & 0x00FF00FF for shift in (0, 8))
    return _bits(even * 3, 8, 0x00030003) | ((odd * 3) & 0x03000300)


def _tq1_0(block: Block) -> Group:
    """The digits of 32 bytes are the first 160 weights, of 16 more the next 80, then of "last"."""
    is_early, last, words = block.group < 5, block.item("last"), []
    for half in _HALVES:
        digit = where(is_early, block.group, 2 * block.group + half - 10)
        power = where(digit < 4, _bits(literal(0x1B090301, "i32"), 8 * (digit & 3), 255), 81)
        for j, word in enumerate(block.words("trits", where(is_early, literal(half, "i32"), 2), 4)):
            is_last = digit.equals(5)
            words.append(_trits(where(is_last, last, word), where(is_last, 3**j, power)))
    return Group(words, [_from_half(block.item("d"))], zero=1, top=2)


def _tq2_0(block: Block) -> Group:
    """Four groups share 32 bytes."""
    runs = [block.words("crumbs", 2 * (block.group >> 2) + half, 4) for half in _HALVES]
    words = [_bits(word, 2 * (block.group & 3), 3 * EACH_BYTE) for run in runs for word in run]
    return Group(words, [_from_half(block.item("d"))], zero=1, top=3)


def _nvfp4(block: Block) -> Group:
    """Sixteen weights have a scale in E4M3, and eight bytes with the first eight in low nibbles."""
    stored, pair = block.words("nibbles", block.group, 4), block.item("scales", block.group)
    table = [level + 12 for level in FP4_LEVELS]
    words = [
        _looked_up(_bits(stored[2 * half + j], shift, 15 * EACH_BYTE), table)
        for half in _HALVES
        for shift in (0, 4)
        for j in range(2)
    ]
    scales = []
    for code in (pair & 255, pair >> 8):
        # In a float16's places, the bits stand for 1/256 of the scale. The levels are doubled.
        scales.append(where(code.equals(0x7F), 0, _from_half((code & 0x7F) << 7) * 128))
    return Group(words, scales, zero=12, top=24)


def _set_nvfp4_scales(blocks: Bytes, scales: NDArray[Any]) -> None:
    """Each is up to two codes off, so that a block's four differ."""
    nearest = (np.abs(scales / 128).astype(np.float16).view(np.int16) + 64) >> 7
    blocks[:, :4] = np.clip(nearest + blocks[:, :4] % 5 - 2, 0, 0x7E)


DESCRIBED = {
    "iq1_s": Description(
        {"d": "H", "codes": "8I", "rest": "8H"}, _iq1_s, _half_at(0), _iq1_codebook
    ),
    "iq1_m": Description(
        {"codes": "8I", "rest": "8H", "scales": "2I"}, _iq1_m, _set_iq1_m_scales, _iq1_codebook
    ),
    "tq1_0": Description({"trits": "12I", "last": "I", "d": "H"}, _tq1_0, _half_at(52)),
    "tq2_0": Description({"crumbs": "16I", "d": "H"}, _tq2_0, _half_at(64)),
    "nvfp4": Description({"scales": "2H", "nibbles": "8I"}, _nvfp4, _set_nvfp4_scales),
}
