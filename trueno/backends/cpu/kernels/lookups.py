"""The kernel of `get_rows`."""

from functools import cache

from trueno.backends.cpu.kernels.rows import reader, row_store
from trueno.backends.cpu.kernels.weights import row_bytes, unpack
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value

#: The columns that are decoded at once, which are whole blocks of any format.
_SPAN = 256


@cache
def get_rows(processor: Processor, dtype: str) -> Routine:
    """A task is an id."""
    code, panel = Code("get_rows", processor), processor.panel
    columns = code.integer("columns")

    def decode_row(row: Value, out: Pointer) -> None:
        """It decodes the row's whole panel, and keeps one lane."""
        lane, decoded = row % panel, code.local("f32", _SPAN * panel)
        weights = code.buffer("weights", "i8") + (row - lane) * row_bytes(dtype, columns)
        for first in code.range(0, columns, _SPAN):
            count = (columns - first).min(_SPAN)
            code.call(unpack(processor, dtype), weights, first, count, decoded)
            for column in code.range(0, count):
                out[first + column] = decoded[column * panel + lane]

    for task in code.tasks():
        row, out = code.buffer("ids", "i32")[task].to("i64"), code.buffer("out") + task * columns
        exists = row.is_below(code.integer("rows"))
        code.report(~exists, code.integer("check"), row)
        with code.when(exists):
            if dtype == "f32":
                row_store(code, out, columns, reader(code, code.buffer("weights") + row * columns))
            else:
                decode_row(row, out)
    return code.finish()
