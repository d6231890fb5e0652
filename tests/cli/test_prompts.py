import json
import signal
import subprocess
from pathlib import Path

import pytest

import trueno
from tests.cli.support import ON_CPU, PATIENCE, library_answer, started, user
from trueno.cli.prompt_files import IN_FLIGHT, ResultFile

RELEASED = Path(__file__).with_name("released")
LINES = [
    '"one"',
    '{"id": "b", "prompt": "héllo 🦙\u2028there", "topic": "ignored"}',
    '{"id": 0, "messages": [{"role": "user", "content": "three"}], "max_tokens": 2}',
]
CLEAN = "\n".join(LINES) + "\n"


def results(text):
    return sorted(map(json.loads, filter(None, text.split("\n"))), key=lambda r: r["line"])


@pytest.fixture
def answer(cli, tiny, tmp_path):
    def run(content, *flags):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("run", tiny, "--prompts", path, "--max-tokens", 5, *ON_CPU, *flags)

    return run


def test_each_line_gets_the_answer_that_it_would_get_alone(answer, tiny):
    done = answer(CLEAN)
    assert done.status == 0
    assert [(r["line"], r.get("id"), r["text"]) for r in results(done.out)] == [
        (1, None, library_answer(tiny, [user("one")], max_tokens=5)),
        (2, "b", library_answer(tiny, [user("héllo 🦙\u2028there")], max_tokens=5)),
        (3, 0, library_answer(tiny, [user("three")], max_tokens=2)),
    ]


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN.encode("utf-8-sig"), [1, 2, 3]),
        (CLEAN.encode("utf-16"), [1, 2, 3]),
        (CLEAN.replace("\n", "\r\n"), [1, 2, 3]),
        (CLEAN.rstrip(), [1, 2, 3]),
        (CLEAN.replace('"user"', '" User"'), [1, 2, 3]),
        ("\n" + CLEAN.replace("\n", "\n \t\n"), [2, 4, 6]),
        (CLEAN.replace(": 2}", ": 2.0}"), [1, 2, 3]),
        (CLEAN.replace(": 2}", ': " 2"}'), [1, 2, 3]),
        (json.dumps(list(map(json.loads, LINES))), [1, 2, 3]),
        (json.dumps(list(map(json.loads, LINES)), indent=2).encode("utf-16"), [1, 2, 3]),
    ],
    ids=[
        *("BOM", "UTF-16", "CRLF", "no final newline", "typed role", "blank lines"),
        *("2.0", "number as text", "array", "indented array"),
    ],
)
def test_how_the_file_was_saved_does_not_matter(answer, content, numbers):
    clean = [r | {"line": n} for r, n in zip(results(answer(CLEAN).out), numbers, strict=True)]
    assert results(answer(content).out) == clean


def test_options_written_as_text_keep_their_meaning(answer):
    typed = {"prompt": "a", "temperature": "0.5", "seed": "7", "ignore_eos": "FALSE", "stop": "3"}
    clean = {"prompt": "a", "temperature": 0.5, "seed": 7, "ignore_eos": False, "stop": "3"}
    assert answer(json.dumps(typed)).out == answer(json.dumps(clean)).out != ""


def test_a_line_may_have_tools_and_logprobs_and_is_still_resumed(answer, tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    line = {"prompt": "a", "tools": tools, "tool_choice": "f", "logprobs": 1, "max_tokens": 99}
    output = ("--output", tmp_path / "results.jsonl", "--resume")
    assert answer(json.dumps(line), *output).status == 0
    (result,) = results(output[1].read_text("utf-8"))
    assert (result["tool_calls"][0]["name"], len(result["token_logprobs"])) == (
        "f",
        result["tokens"],
    )
    assert "1 kept" in answer(json.dumps(line), *output).err


def test_progress_in_a_log_is_a_few_plain_lines(answer):
    err = answer('"a"\n' * 40, "--raw").err
    assert "\r" not in err and "100%" in err and err.count("\n") < 8


def test_a_broken_array_is_one_error_that_names_its_line(answer):
    done = answer('[\n\n"a",\n"b"\n"c"\n]')
    assert done[:2] == (1, "") and "line 5: the JSON array is broken" in done.err


def test_prompts_can_come_through_a_pipe(answer, tiny):
    arguments = ("run", tiny, "--prompts", "-", "--max-tokens", 5, *ON_CPU)
    with started(*arguments, stdin=subprocess.PIPE) as process:
        out, _ = process.communicate(CLEAN.encode(), PATIENCE)
    assert results(out.decode()) == results(answer(CLEAN).out)


def test_a_bad_line_is_reported_by_number_and_the_others_still_run(answer):
    bad = {
        b"plain text": "not JSON",
        b'"caf\xe9"': "not valid UTF-8",
        b"[1]": "a JSON string, or an object",
        b'{"text": "x"}': "only ['text']",
        b'{"prompt": 5}': "must be a string",
        b'{"prompt": "x", "messages": []}': "keep one",
        b'{"messages": ["x"]}': "must list objects",
        b'{"messages": [{"role": "user"}]}': "must be text",
        b'{"prompt": "x", "top_p": 7}': "top_p",
        b'{"prompt": "x", "max_tokens": "many"}': "max_tokens",
        b"[" * 100_000: "too deep",
        b'"%s"' % (b"? " * 99): "the context holds 64",
    }
    done = answer(b"\n".join([*bad, b'"fine"']), "--context", 64)
    assert done.status == 1
    assert [r["line"] for r in results(done.out)] == [len(bad) + 1]
    for number, cause in enumerate(bad.values(), 1):
        assert cause in done.err.partition(f", line {number}: ")[2].partition("\n")[0]


def test_an_empty_file_is_an_error(answer):
    done = answer("\n")
    assert done.status == 1 and "holds no prompts" in done.err


def test_requests_share_steps_but_only_a_few_are_held_at_once(answer, monkeypatch):
    generate, add, held = trueno.llm.Model.generate, ResultFile.add, [0]

    def counting(method, change):
        return lambda *a, **k: (held.append(held[-1] + change), method(*a, **k))[1]

    monkeypatch.setattr(trueno.llm.Model, "generate", counting(generate, +1))
    monkeypatch.setattr(ResultFile, "add", counting(add, -1))
    assert len(results(answer('"a"\n' * 2 * IN_FLIGHT, "--raw").out)) == 2 * IN_FLIGHT
    assert max(held) == IN_FLIGHT


def test_an_existing_output_is_never_overwritten(answer, tmp_path):
    output = tmp_path / "results.jsonl"
    assert answer(CLEAN, "--output", output)[:2] == (0, "")
    before = output.read_bytes()
    again = answer(CLEAN, "--output", output)
    assert again.status == 1 and "--resume" in again.err and output.read_bytes() == before
    onto_the_input = answer(CLEAN, "--output", tmp_path / "prompts.jsonl", "--resume")
    assert onto_the_input.status == 1 and (tmp_path / "prompts.jsonl").read_text("utf-8") == CLEAN


def test_resuming_answers_the_lines_that_are_new_changed_or_torn(answer, tmp_path):
    output = tmp_path / "results.jsonl"
    first, second, third = (json.dumps(result) for result in results(answer(CLEAN).out))
    output.write_text(earlier := f"{first}\n{second}\n{third[:20]}")
    done = answer(CLEAN.replace("one", "changed") + '"four"', "--output", output, "--resume")
    assert "3 answered, 0 failed, 1 kept" in done.err
    added = output.read_text("utf-8").removeprefix(earlier + "\n")
    assert [result["line"] for result in results(added)] == [1, 3, 4]


def test_results_of_release_0_1_are_resumed(answer, tmp_path):
    stored = (RELEASED / "results.jsonl").read_bytes()
    (output := tmp_path / "results.jsonl").write_bytes(stored)
    done = answer((RELEASED / "prompts.jsonl").read_bytes(), "--output", output, "--resume")
    assert "0 answered, 0 failed, 3 kept" in done.err and output.read_bytes() == stored


def test_ctrl_c_leaves_whole_results(tiny, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('"a"\n' * 100_000)
    with started("run", tiny, "--prompts", path, "--max-tokens", 2, *ON_CPU) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        out = first + process.stdout.read()
        assert process.wait(PATIENCE) == 130 and b"Traceback" not in process.stderr.read()
    assert out.endswith(b"\n") and 0 < len(results(out.decode())) < 100_000
