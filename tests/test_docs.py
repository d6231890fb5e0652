"""The manual's Python runs as written, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

from tests.support import CACHE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
async def test_code_blocks_run(page, tmp_path, monkeypatch):
    """A page's blocks share their names. A line that ends in `# -> TEXT` must print TEXT."""
    text, printed = page.read_text(), []
    # A real model is slow to compile for a software adapter, and other tests run it there.
    monkeypatch.setenv("TRUENO_BACKEND", "cpu" if "llm.load(" in text else "wgpu")
    monkeypatch.setenv("TRUENO_CACHE", str(CACHE / "trueno"))
    monkeypatch.chdir(tmp_path)
    scope = {
        "__name__": page.stem,
        "print": lambda *values, **_: printed.append(" ".join(map(str, values))),
    }
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        printed.clear()
        if coroutine := eval(code, scope):
            await coroutine
        for promised in re.findall(r"# -> (.*)", block[1]):
            assert promised in printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
