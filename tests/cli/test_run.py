import io
import json
import re
import signal
import sys

import pytest

import trueno
from tests.cli.support import ENDLESS, ON_CPU, PATIENCE, library_answer, started, user
from tests.llm.dictation import dictate
from tests.llm.small import small
from tests.support import targets
from trueno.backends.selection import open_fastest
from trueno.llm.synthetic import write_random_model


def test_stdout_is_the_answer_to_the_templated_prompt_and_nothing_else(cli, tiny):
    done = cli("run", tiny, "-p", "hello", "--max-tokens", 12, *ON_CPU)
    assert (done.status, done.out) == (0, library_answer(tiny, [user("hello")], max_tokens=12))
    assert "(cpu, not a GPU)" in done.err and "tokens/s" in done.err


def test_a_dash_reads_the_prompt_from_standard_input(cli, tiny, monkeypatch):
    def piped(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return cli("run", tiny, "-p", "-", "--max-tokens", 8, *flags, *ON_CPU)

    assert piped("one\ntwo\n").out == library_answer(tiny, [user("one\ntwo")], max_tokens=8)
    assert piped("one\n", "--raw").out == library_answer(tiny, "one\n", max_tokens=8)
    assert "standard input, which is empty" in piped("\n").err


def test_raw_and_system_change_what_the_model_sees(cli, tiny):
    run = ("run", tiny, "-p", "hello", "--max-tokens", 12, *ON_CPU)
    chat = [{"role": "system", "content": "be brief"}, user("hello")]
    assert cli(*run, "--raw").out == library_answer(tiny, "hello", max_tokens=12)
    assert cli(*run, "--system", "be brief").out == library_answer(tiny, chat, max_tokens=12)


@pytest.mark.parametrize(
    "option",
    [
        *({}, {"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.5}, {"stop": "e"}),
        *({"repetition_penalty": 0.01}, {"presence_penalty": -9}, {"frequency_penalty": -9}),
        *({"regex": "[0-9]+"}, {"grammar": "root ::= [x-z]+"}, {"speculate": "lookup"}),
        {"json_schema": '{"type": "array"}'},
    ],
)
def test_sampling_flags_mean_what_the_library_means(cli, tiny, option):
    options = {"max_tokens": 24, "temperature": 1.5, "seed": 7, **option}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = cli("run", tiny, "-p", "hello", "--raw", *flags, *ON_CPU)
    assert done.out == library_answer(tiny, "hello", **options)


def test_schemas_grammars_and_tools_may_be_files(cli, tiny, tmp_path):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]

    def run(flag, content, *more):
        (path := tmp_path / "given").write_text(content, "utf-8-sig")
        return cli("run", tiny, "-p", "hi", flag, path, *more, *ON_CPU).out

    assert run("--json-schema", json.dumps(schema)) == '{"n": 7}'
    assert run("--grammar", 'start: "é"') == "é"
    call = json.loads(run("--tools", json.dumps(tools), "--tool-choice", "f"))
    assert (call["name"], call["arguments"]) == ("f", {"n": 7})


def test_bias_and_logprobs(cli, tiny):
    flags = ("--logit-bias", "33=100", "--logprobs", 2, "--max-tokens", 3, "--temp", 1)
    done = cli("run", tiny, "-p", "hi", *flags, *ON_CPU)
    assert done.out == "!!!" and len(re.findall(r"(?m)^'!' -\d.*\(.*, .*\)$", done.err)) == 3


def test_the_files_own_sampling_applies_only_when_asked_and_flags_beat_it(cli, tmp_path):
    path = small(tmp_path, {"general.sampling.temp": 2.0, "general.sampling.top_k": 5})
    run = ("run", path, "-p", "a", "--raw", "--max-tokens", 16, "--seed", 1, *ON_CPU)
    assert cli(*run).out == library_answer(path, "a", max_tokens=16)
    expected = library_answer(path, "a", max_tokens=16, seed=1, temperature=2, top_k=50)
    assert cli(*run, "--model-defaults", "--top-k", 50).out == expected
    assert cli(*run, "--model-defaults", "--top-k", 50, "--speculate", path).out == expected


def test_template_variables_and_split_reasoning(cli, tmp_path, monkeypatch):
    template = "{{ messages[0].content }}{% if think is true %}<think>{% endif %}"
    path = small(tmp_path, {"tokenizer.chat_template": template})
    dictate(monkeypatch, b"hm</think>ok")
    flags = ("--template", "think=True", "--split-reasoning", "--max-tokens", 12)
    done = cli("run", path, "-p", "a", *flags, *ON_CPU)
    assert done.out == "ok" and done.err.startswith("hm\n")


def test_a_limit_on_reasoning_starts_the_answer(cli, tmp_path):
    path = small(tmp_path, {"tokenizer.chat_template": "{{ messages[0].content }}<think>"})
    flags = ("--max-reasoning-tokens", 2, "--max-tokens", 13, "--logit-bias", "120=100")
    assert cli("run", path, "-p", "a", *flags, *ON_CPU).out.startswith("xx</think>x")


def test_a_model_with_no_template_says_so_and_continues_the_text(cli, tmp_path):
    base = write_random_model(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None})
    done = cli("run", base, "-p", "hello", "--max-tokens", 8, *ON_CPU)
    assert done.out == library_answer(base, "hello", max_tokens=8)
    assert done.err.startswith("trueno: warning: random llama has no chat template")
    assert "--raw" in cli("chat", base, *ON_CPU).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--backend", "metal"], "auto, wgpu, cuda, cpu"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--temperature", "-1"], "temperature"),
        (["--quantize", "q4_0", *ON_CPU], "is a GGUF file"),
        (["--context", "4", *ON_CPU], "the context holds 4"),
        (["--json-schema", "{type}"], "--json-schema is not JSON"),
        (["--grammar", "absent.gbnf"], "absent.gbnf"),
        (["--logit-bias", "word=1"], "an id in logit_bias"),
        (["--raw", "--system", "x"], "--raw"),
        (["--output", "x"], "--prompts"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(cli, tiny, flags, cause):
    status, out, err = cli("run", tiny, "-p", "hello", *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("trueno: error: ") and cause in err


def test_a_missing_model_is_one_line_whatever_the_device(cli):
    assert cli("run", "absent.gguf", "-p", "hi").err.count("\n") == 1


def test_a_flag_beats_the_config_file(cli, tiny, tmp_path):
    (config := tmp_path / "trueno.toml").write_text('backend = "cpu"\nadapter = "no such card"')
    assert re.search(r"chosen: .*\(cpu, not a GPU\)\n", cli("devices", "--config", config).out)
    assert "no such card" in cli("devices", "--config", config, "--backend", "wgpu").err


def test_devices_lists_what_the_library_finds(cli):
    assert cli("devices", *ON_CPU).out.startswith(repr(trueno.list_devices()))


def test_version(cli):
    assert cli("--version") == (0, f"trueno {trueno.__version__}\n", "")


def test_convert_writes_a_model_that_runs(cli, tmp_path):
    from tests.llm.checkpoints import save_model

    save_model(tmp_path / "folder")
    assert (
        cli("convert", tmp_path / "folder", tmp_path / "m.gguf", "--quantize", "Q8_0").status == 0
    )
    run = ("-p", "hello", "--raw", "--max-tokens", 4, *ON_CPU)
    answer = cli("run", tmp_path / "m.gguf", *run).out
    assert answer and answer == cli("run", tmp_path / "folder", "--quantize", "q8_0", *run).out


@pytest.mark.parametrize(
    ("disturb", "status"),
    [(lambda p: p.stdout.close(), 141), (lambda p: p.send_signal(signal.SIGINT), 130)],
    ids=["closed pipe", "Ctrl-C"],
)
def test_a_run_that_is_cut_off_ends_quietly(tiny, disturb, status):
    with started("run", tiny, "-p", "hello", *ENDLESS, *ON_CPU) as process:
        process.stdout.read(1)
        disturb(process)
        assert process.wait(PATIENCE) == status
        assert not process.stderr.read().strip()


def test_a_stdout_that_cannot_encode_the_answer_gets_replacements(tiny):
    expected = library_answer(tiny, [user("🦙")], max_tokens=32)
    assert not expected.isascii()
    arguments = ("run", tiny, "-p", "🦙", "--max-tokens", 32, *ON_CPU)
    with started(*arguments, variables={"PYTHONIOENCODING": "ascii"}) as process:
        out, _ = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (0, expected.encode("ascii", "replace"))


@pytest.mark.parametrize(
    ("words", "piped", "asked"),
    [
        (["Why?"], "", "Why?"),
        (["Sum", "up:"], "a\nb\n", "Sum up:\n\na\nb"),
        ([], "Why?\n", "Why?"),
        (["-p", "Why?"], "unread", "Why?"),
    ],
)
def test_piped_text_is_added_to_a_question_but_not_to_p(
    cli, tiny, monkeypatch, words, piped, asked
):
    monkeypatch.setattr("sys.stdin", io.StringIO(piped))
    done = cli("run", tiny, "--max-tokens", 8, *words, *ON_CPU)
    assert done[:2] == (0, library_answer(tiny, [user(asked)], max_tokens=8))


@pytest.mark.skipif(targets.HARDWARE_ONLY, reason="is about a machine without a GPU")
def test_without_a_gpu_devices_says_what_each_kind_of_work_takes(cli, monkeypatch):
    monkeypatch.setattr("trueno.backends.cuda.find_devices", list)
    with pytest.warns(RuntimeWarning):
        taken = [open_fastest().info, trueno.open_device().info]
    chosen = re.findall(r"^chosen(.*?): (.*)", cli("devices").out, re.MULTILINE)
    assert [name for _, name in chosen] == [str(info) for info in taken]
    assert "models" in chosen[0][0] and [info.backend for info in taken] == ["cpu", "wgpu"]
