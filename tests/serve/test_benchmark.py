import json

import pytest

from benchmarks import server
from tests.cli.support import ON_CPU
from tests.llm.small import small


def test_the_server_is_measured_beside_the_library(tmp_path):
    flags = ("--clients", "2", "--tokens", "8", "--samples", "1", "--no-peers", *ON_CPU)
    assert server.main([str(small(tmp_path)), "--json", str(tmp_path / "out"), *flags]) == 0
    figures = json.loads((tmp_path / "out").read_text())["figures"]
    found = {(figure["engine"], figure["name"]): figure["value"] for figure in figures}
    ratio = found["trueno serve", "2 clients"] / found["trueno cpu", "2 clients"]
    assert found["trueno serve", "2 clients / trueno cpu"] == pytest.approx(ratio)
    assert found["trueno serve", "2 clients, first token"] > 0
