import pytest

from tests.cli.support import Finished
from tests.support import CACHE
from trueno.cli import main
from trueno.llm.synthetic import write_random_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Empty but for the CPU's machine code, which every command would otherwise compile again."""
    own, machine_code = tmp_path / "cache", CACHE / "trueno/cpu"
    machine_code.mkdir(parents=True, exist_ok=True)
    own.mkdir()
    (own / "cpu").symlink_to(machine_code, target_is_directory=True)
    monkeypatch.setenv("TRUENO_CACHE", str(own))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    return run
