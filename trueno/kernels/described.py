"""The arithmetic of a described weight format, as functions for `formats/described` to call."""

from collections.abc import Sequence
from dataclasses import dataclass

from trueno.core.expr import Expr
from trueno.kernels.ir.printers import PRINTERS
from trueno.quant.described import DESCRIBED, EACH_BYTE, Load
from trueno.quant.formats import FORMATS
from trueno.quant.layout import GROUP


@dataclass(frozen=True)
class Fetch:
    """A load, in the terms of a template."""

    name: str
    item_bytes: int
    #: The call that gives the item's number within its block, or within the codebook.
    index: str
    #: The bytes of a block that the planes before this one hold.
    before: int
    #: How many such items a block has.
    per_block: int


class Decoder:
    """Its calls take an i32 `group`, and then the words that the fetches have given."""

    def __init__(self, dtype: str, language: str, prefix: str) -> None:
        self._form, self._language, self._prefix = DESCRIBED[dtype], language, prefix
        block, group = self._form.decoded
        self.block_groups = FORMATS[dtype].block_size // GROUP
        self.block_bytes = FORMATS[dtype].block_bytes
        self.functions: list[str] = []
        self._known = {block.group: "group"}
        self.fields = self._fetches([load for load in block.loads if load.field], "field")
        self.rows = self._fetches([load for load in block.loads if not load.field], "row")
        # Adding 128 - zero carries into no other byte, and the top bit then is the sign's opposite.
        raised = [word + (128 - group.zero) * EACH_BYTE for word in group.words]
        self.words = [self._call(word ^ (-127 * EACH_BYTE - 1)) for word in raised]
        self.scales = [self._call(scale) for scale in group.scales]

    def _fetches(self, loads: Sequence[Load], kind: str) -> list[Fetch]:
        fetches = []
        for n, load in enumerate(loads):
            before, size = self._form.place(load.field) if load.field else (self.block_bytes, 0)
            index, per_block = self._call(load.index), size // load.item_bytes
            fetches.append(Fetch(f"{kind}{n}", load.item_bytes, index, before, per_block))
        for load, fetch in zip(loads, fetches, strict=True):
            for lane, word in zip("xyzw", load.words, strict=False):
                self._known[word] = f"{fetch.name}.{lane}" if len(load.words) > 1 else fetch.name
        return fetches

    def _call(self, result: Expr) -> str:
        name, printer = f"{self._prefix}_part{len(self.functions)}", PRINTERS[self._language]()
        self.functions.append(printer.function(name, list(self._known), result))
        arguments = [f"{printer.type('i32')}({text})" for text in self._known.values()]
        return f"{name}({', '.join(arguments)})"
