"""The rules of the source tree that import-linter does not hold."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in sorted(ROOT.glob("trueno/**/*.py"))
}
#: wgpu-py has no public way to its native objects, nor PyTorch to its trees of tensors. Named
#: tuples and enums spell their members so.
FOREIGN = {"_internal", "_device", "_pytree"}
FOREIGN |= {"_asdict", "_make", "_replace", "_fields", "_name_", "_value_"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_version"


def imported(tree):
    """Also inside functions, and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield (member, "") if member in MODULES else (node.module, alias.name)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)


def test_no_imports_run_in_a_circle():
    edges = {name: {module for module, _ in imported(tree)} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) >= len(MODULES) > 100


def test_a_private_name_stays_in_its_module():
    leaks = set()
    for name, tree in MODULES.items():
        nodes = list(ast.walk(tree))
        own = {
            node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        own |= {node.id for node in stores if isinstance(node, ast.Name)}
        own |= {
            node.attr
            for node in stores
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        }
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - own - FOREIGN
        used |= {member for module, member in imported(tree) if module in MODULES}
        leaks |= {f"{name}: {each}" for each in used if is_private(each)}
    assert leaks == set()
