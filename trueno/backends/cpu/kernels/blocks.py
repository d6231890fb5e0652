"""How packed weights lie in memory on the CPU, and how a decoder reads them.

A matrix is cut into panels of `Processor.panel` rows. A panel keeps GGUF's blocks and their fields
as they are, but stores each item (a byte, a half or a word) of all its rows side by side. For Q4_0,
whose block is a half `d` and four words of nibbles:

    block 0:  d of row 0, d of row 1, ... | word 0 of row 0, word 0 of row 1, ... | word 1 ...
    block 1:  ...

So a lane is a row, a panel is read from start to end, and no sum ever crosses lanes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from trueno.backends.cpu.llvm.code import LINE_BYTES, Code
from trueno.backends.cpu.llvm.instructions import from_half
from trueno.backends.cpu.llvm.values import Integer, Pointer, Value

#: The columns that are decoded at once. They come as eight words, of which word j has a byte for
#: each of the columns 4j to 4j + 3.
GROUP, GROUP_WORDS = 32, 8
#: Masks for the lowest bits of each byte of a word.
FOUR_BITS, TWO_BITS, ONE_BIT = 0x0F0F0F0F, 0x03030303, 0x01010101
#: How far ahead of its reader a panel is requested, for each level of cache. The second covers the
#: latency of memory. With the first as well, GEMV reads up to 15% faster.
_AHEAD_BYTES = {2: 8192, 1: 4096}

#: Writes the code for word j. A word is decoded only where it is used, since a whole group would
#: fill all of AVX2's registers.
Words = Callable[[int], Value]


@dataclass(frozen=True)
class Levels:
    """A group, or half of one, whose weights are scale * (level - zero) - minimum."""

    words: Words
    scale: Value
    #: The largest level, or None if levels are signed bytes.
    top: int | None = None
    zero: int = 0
    minimum: Value | None = None


@dataclass(frozen=True)
class Block:
    """One block of every row of a panel. Offsets are those within GGUF's block, in bytes."""

    code: Code
    start: Pointer

    def at(self, offset: Integer, kind: str = "i8") -> Pointer:
        return (self.start + offset * self.code.processor.panel).of(kind)

    def stored(self, offset: Integer, kind: str) -> Value:
        return self.at(offset, kind).load(self.code.processor.panel)

    def byte(self, offset: Integer, signed: bool = False) -> Value:
        """As an i32, like the next two."""
        return self.stored(offset, "i8").to("i32", signed)

    def short(self, offset: Integer) -> Value:
        return self.stored(offset, "i16").to("i32", signed=False)

    def word(self, offset: Integer) -> Value:
        return self.stored(offset, "i32")

    def half(self, offset: Integer) -> Value:
        """A float16, as a float32."""
        return from_half(self.code, self.stored(offset, "i16"))

    def fields(self, offset: Integer, shift: Integer, mask: int) -> Words:
        """The same bits of each of 32 bytes."""
        return lambda j: bits(self.word(offset + 4 * j), shift, mask)

    def nibbles(self, offset: Integer) -> Words:
        """Sixteen bytes, with the first 16 columns in their low halves."""
        return lambda j: bits(self.word(offset + 4 * (j % 4)), 4 * (j // 4), FOUR_BITS)

    def prefetch(self, offset: Integer, count: int) -> None:
        """Ahead of a reader that is at these `count` bytes."""
        for level, ahead in _AHEAD_BYTES.items():
            for line in range(0, count * self.code.processor.panel, LINE_BYTES):
                (self.at(offset) + (ahead + line)).prefetch(level)


def bits(x: Value, shift: Integer, mask: int) -> Value:
    """(x >> shift) & mask, in the kind of `x` even if the shift comes from a loop's counter."""
    return (x >> (shift.to(x.kind) if isinstance(shift, Value) else shift)) & mask


def one_bit_to_a_byte(four_bits: Value) -> Value:
    """Bit b becomes the lowest bit of byte b. The factor shifts by 0, 7, 14 and 21 at once."""
    return (four_bits * 0x204081) & ONE_BIT
