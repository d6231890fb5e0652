import json
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.cli.support import ON_CPU
from tests.onnx.support import model
from tests.support.tools import TINY_SCALE
from trueno.bench.plan import Scale


@pytest.fixture(autouse=True)
def tiny_scale(monkeypatch):
    monkeypatch.setattr(Scale, "of", lambda **kind: TINY_SCALE)


def test_the_table_the_json_and_the_chart_hold_the_same_run(cli, tiny, tmp_path):
    data, chart = tmp_path / "new" / "figures.json", tmp_path / "chart.svg"
    only = ("--only", "Decode, gemv")
    done = cli("bench", tiny, *only, "--json", data, "--chart", chart, *ON_CPU)
    figures = json.loads(data.read_text())["figures"]
    assert done.status == 0 and {f["section"] for f in figures} == {"bandwidth", "gemv", "decode"}
    drawn = "\n".join(ElementTree.parse(chart).getroot().itertext())
    for figure in figures:
        assert "not a GPU" in figure["measured_on"]
        for part in ("name", "subject", "measured_on"):
            assert figure[part] in done.out and figure[part] in drawn


def test_a_profile_is_a_table_and_a_trace(cli, tmp_path):
    done = cli("bench", "--profile", "--trace", tmp_path / "trace.json", *ON_CPU)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert done.status == 0 and f"{len(events)} launches" in done.out and "GB/s" in done.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only", "gemx"], "'gemx' is not one of bandwidth, gemv"),
        (["--shapes", "gpt-9"], "qwen2.5-1.5b"),
        (["--shapes", "none", "--only", "decode", *ON_CPU], "nothing was measured"),
        (["--shapes", "none", "--profile", *ON_CPU], "needs a MODEL"),
        (["--adapter", "no such card"], "no device fits"),
        ([__file__, *ON_CPU], "GGUF"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(cli, flags, cause):
    status, out, err = cli("bench", *flags)
    assert status and not out and cause in err


def test_an_onnx_model_is_measured_or_profiled_at_the_sizes_given(cli, tmp_path):
    made = model(
        "(int64[batch,words] ids) => (float[batch,words] y) { y = Gather(w, ids) }",
        w=np.float32([1, 2]),
    )
    (path := tmp_path / "lookup.onnx").write_bytes(made.SerializeToString())
    done = cli("bench", path, "--size", "words=7", *ON_CPU)
    assert done.status == 0 and "lookup on 1x7" in done.out and "runs/s" in done.out
    assert "gather" in cli("bench", path, "--profile", *ON_CPU).out
    done = cli("bench", path, "--size", "tokens=7", *ON_CPU)
    assert (
        done.status
        and "no size called 'tokens'; its inputs are ids: int64[batch, words]" in done.err
    )
