"""What was written against a release keeps working. Nothing under `released/` may change.

The files that users stored are tested beside the code that reads them: converted models in
`llm/stored`, results in `cli/released`, tuning files in `tune/released`, and the benchmarks' JSON
in `bench`.
"""

import ast
import re
import runpy
from pathlib import Path

import pytest

from tests.support import interface
from trueno.cli import main
from trueno.llm.synthetic import write_random_model

RELEASES = sorted((Path(__file__).parent / "released").glob("*.*.*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def signatures(record):
    """For each name in a record of the interface, its parameters, or None if it lists none."""
    found = {}
    for line in record.splitlines():
        name, _, parameters = line.removesuffix("(...)").partition("(")
        parameters = re.sub(r"<[^>]*>", "_", parameters)
        found[name] = ast.parse(f"def f({parameters}: ...").body[0].args if parameters else None
    return found


def takes_every_call_of(old, new):
    old_order, new_order = ([a.arg for a in x.posonlyargs + x.args] for x in (old, new))
    old_names, new_names = ({a.arg for a in x.args + x.kwonlyargs} for x in (old, new))
    return (
        new_order[: len(old_order)] == old_order
        and old_names <= new_names
        and required(new) <= required(old)
        and all(getattr(new, rest) for rest in ("vararg", "kwarg") if getattr(old, rest))
    )


def required(parameters):
    in_order = parameters.posonlyargs + parameters.args
    by_name = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    without_default = in_order[: len(in_order) - len(parameters.defaults)]
    return {a.arg for a in without_default} | {a.arg for a, default in by_name if not default}


@each_release
def test_its_names_are_there_and_take_the_same_calls(release):
    today = signatures(interface.record())
    for name, old in signatures((release / "interface.txt").read_text("utf-8")).items():
        assert name in today
        assert old is None or takes_every_call_of(old, today[name]), name


@pytest.mark.parametrize("changed", ["f(b, a=1)", "f(a)", "f(a, b)", "f(a, b=1, *, c)"])
def test_a_signature_that_breaks_a_call_is_noticed(changed):
    assert not takes_every_call_of(signatures("f(a, b=1)")["f"], signatures(changed)["f"])


@each_release
def test_its_commands_take_their_flags(release, capsys):
    for line in (release / "commands.txt").read_text("utf-8").splitlines():
        command, *flags = line.split()
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert set(flags) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("wgpu", marks=pytest.mark.slow)])
@each_release
def test_its_program_runs(release, backend, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRUENO_BACKEND", backend)
    monkeypatch.setattr("sys.argv", ["program.py", str(write_random_model(tmp_path / "m.gguf"))])
    runpy.run_path(str(release / "program.py"))["device"].close()
    assert capsys.readouterr().out == "passed\n"
