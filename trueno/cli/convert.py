"""Convert a safetensors model to a GGUF file, or quantize an F16 GGUF file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from trueno.cli import options
from trueno.cli.console import note
from trueno.llm.convert.weights import convert
from trueno.llm.files.companions import projector_name


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, a file, or OWNER/NAME on the hub"
    )
    parser.add_argument("out", metavar="OUT.gguf", help="the file to write")
    options.add_quantize_option(parser)


def run(arguments: Namespace) -> int:
    path = convert(arguments.source, arguments.out, arguments.quantize, progress=True)
    for written in filter(Path.exists, [path, projector_name(path)]):
        note(f"wrote {written} ({written.stat().st_size / 1e6:,.1f} MB)")
    return 0
