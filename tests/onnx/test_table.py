"""The manual's table of ops is the one that the code has. `python -m tests.onnx.test_table`
writes it."""

import re
from pathlib import Path

import onnx

from trueno.onnx.ops import OPERATORS
from trueno.onnx.reading import has_function

PAGE = Path(__file__).parents[2] / "docs/reference/onnx.md"
SECTION = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def table():
    schemas = {x.name: x for x in onnx.defs.get_all_schemas() if not x.domain}
    others = schemas.keys() - OPERATORS.keys()
    expanded = {name for name in others if has_function(schemas[name])}
    rows = {
        "As trueno ops": OPERATORS.keys() & schemas.keys(),
        "As trueno ops, from ONNX Runtime's own": {
            name.removeprefix("com.microsoft.") for name in OPERATORS.keys() - schemas.keys()
        },
        "By ONNX's own function for it": expanded,
        "Refused": others - expanded,
    }
    return [
        f"With onnx {onnx.__version__}, which ends at opset {onnx.defs.onnx_opset_version()}:",
        "",
        "| How it runs | Count | Ops |",
        "| --- | --- | --- |",
        *(f"| {how} | {len(ops)} | {', '.join(sorted(ops))} |" for how, ops in rows.items()),
    ]


def test_the_table_is_current():
    written, made = SECTION.search(PAGE.read_text("utf-8"))[0].splitlines(), table()
    # The last two rows also depend on the version of onnx.
    rows = slice(None) if written[0] == made[0] else slice(1, -2)
    assert written[rows] == made[rows]


def test_an_op_that_runs_by_its_function_has_one_in_every_opset():
    schemas = [x for x in onnx.defs.get_all_schemas_with_history() if not x.domain]
    expanded = {x.name for x in schemas if has_function(x)} - OPERATORS.keys()
    for name in expanded:
        for opset in range(11, onnx.defs.onnx_opset_version() + 1):
            assert not onnx.defs.has(name, opset) or has_function(onnx.defs.get_schema(name, opset))


if __name__ == "__main__":
    PAGE.write_text(SECTION.sub("\n".join([*table(), ""]), PAGE.read_text("utf-8")), "utf-8")
