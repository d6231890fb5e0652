import io
import json

import numpy as np
import pytest

import trueno
from tests.cli.support import ON_CPU
from tests.llm.encoders import RERANKER, save
from tests.support import targets
from trueno.cli.text_files import read_texts
from trueno.llm.convert.weights import convert

QUERY = "How is bread made?"
TEXTS = ["the llama 🦙", "[a] storm", "why is bread made"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for kind in ("AutoModel", RERANKER):
        save(folder / kind, kind=kind)
    return [convert(folder / kind, folder / f"{kind}.gguf") for kind in ("AutoModel", RERANKER)]


@pytest.fixture
def vectors(paths):
    return trueno.llm.load(paths[0], targets.shared_device("native")).embed_sync(TEXTS)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_arguments_and_standard_input_give_exact_lines(cli, paths, vectors, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(TEXTS).encode())))
    for texts in (TEXTS, []):
        found = records(cli("embed", paths[0], *ON_CPU, *texts).out)
        assert [record["text"] for record in found] == TEXTS
        assert np.array_equal(np.float32([record["embedding"] for record in found]), vectors)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n\r\n")]
)
def test_a_file_becomes_an_array(cli, paths, vectors, tmp_path, encoding, end):
    (source := tmp_path / "in.txt").write_bytes(end.join([*TEXTS, ""]).encode(encoding))
    done = cli("embed", paths[0], "--input", source, "--output", tmp_path / "out.npy", *ON_CPU)
    assert (done.status, done.out) == (0, "")
    assert np.array_equal(np.load(tmp_path / "out.npy"), vectors)


def test_a_reranker_scores_json_lines_and_keeps_their_keys(cli, paths, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('"a\\nstorm"\n\n{"id": 7, "text": "bread"}\n')
    done = cli("embed", paths[1], "--input", source, "--query", QUERY, *ON_CPU)
    reranker = trueno.llm.load(paths[1], targets.shared_device("native"))
    first, second = map(pytest.approx, reranker.rerank_sync(QUERY, ["a\nstorm", "bread"]))
    assert records(done.out) == [
        {"line": 1, "text": "a\nstorm", "score": first},
        {"line": 3, "id": 7, "text": "bread", "score": second},
    ]


def test_a_slip_is_one_line_and_writes_nothing(cli, paths, tiny, tmp_path):
    (long := tmp_path / "long.txt").write_text("a\n" + "a " * 99)
    (bad := tmp_path / "bad.jsonl").write_text('"a"\n{"prompt": "a"}')
    out = ("--output", tmp_path / "out.npy")
    for arguments, cause in (
        (("embed", paths[0], "--input", long, *out), "line 2: 101 tokens do not fit"),
        (("embed", paths[0], "--input", bad, *out), "line 2 is not a JSON string"),
        (("embed", paths[0], "--input", long, "--output", long), "is the input"),
        (("embed", paths[0], "a", "--query", "b"), "takes no --query"),
        (("embed", paths[1], "a"), "needs --query"),
        (("embed", tiny, "a"), "trueno run"),
        (("run", paths[0], "-p", "a"), "trueno embed"),
    ):
        done = cli(*arguments, *ON_CPU)
        assert (done.status, done.out) == (1, "")
        assert cause in done.err.splitlines()[-1]
    assert not out[1].exists()
    assert cli("embed", paths[0], "--input", long, "--truncate", *out, *ON_CPU).status == 0


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in", None])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TEXTS),
        json.dumps([{"text": text} for text in TEXTS], indent=2),
        "\n".join(map(json.dumps, TEXTS)),
        "\r\n".join(json.dumps({"text": text}) for text in TEXTS),
    ],
    ids=["array", "array of objects", "lines", "lines of objects"],
)
def test_json_gives_its_texts_whatever_the_file_is_called(name, content):
    texts = read_texts(name or "standard input", content.encode())
    assert [each.text for each in texts] == TEXTS


def test_json_on_standard_input_is_embedded_as_its_texts(cli, paths, vectors, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(TEXTS).encode())))
    found = records(cli("embed", paths[0], *ON_CPU).out)
    assert np.array_equal(np.float32([record["embedding"] for record in found]), vectors)


@pytest.mark.parametrize("lines", [['"To be."', '"Or not."'], ["[1]"], ["[1] A note", "42"]])
def test_prose_that_looks_like_json_stays_as_it_is(lines):
    assert [each.text for each in read_texts("in.txt", "\n".join(lines).encode())] == lines


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("in.json", '["a", 3]', "item 2"),
        ("in.json", '["a",\n', "line 1"),
        ("standard input", '{"text": "a"}\n{"text": "b', "line 2"),
    ],
)
def test_broken_json_is_refused_at_its_place(name, content, place):
    with pytest.raises(trueno.TruenoError, match=f"{name}, {place} is not a JSON string"):
        read_texts(name, content.encode())
