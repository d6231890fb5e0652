import json
import runpy
import tempfile

import pytest

from tests.cli.support import ROOT, library_answer, user
from trueno.llm.synthetic import write_random_model


@pytest.fixture
def local_ray(monkeypatch):
    """An instance that listens on the loopback address, and talks to nothing else."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback, on Linux too.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("TRUENO_BACKEND", "cpu")
    import ray
    from ray._private import node, services

    assert services.get_node_ip_address() == "127.0.0.1", "Ray was imported before this test"
    # With the dashboard and usage statistics off, Ray still starts their process, and that asks
    # the clouds' metadata addresses where it is.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *arguments, **keywords: None)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for a socket.
        ray.init(
            "local",
            num_cpus=4,
            num_gpus=0,
            resources={"TPU": 0},  # Looking for TPUs can ask such an address too.
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=folder,
        )
        yield
        ray.shutdown()


@pytest.mark.slow
def test_two_workers_give_each_prompt_the_answer_that_it_gets_alone(local_ray, tmp_path):
    model, prompts = write_random_model(tmp_path / "tiny.gguf"), tmp_path / "prompts.jsonl"
    rows = [{"id": number, "prompt": "the end " * number + "🦙"} for number in range(9)]
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))

    main = runpy.run_path(ROOT / "examples" / "ray_data.py")["main"]
    main([str(model), str(prompts), str(tmp_path / "answers"), "--workers=2", "--max-tokens=4"])

    files = (tmp_path / "answers").iterdir()
    found = [json.loads(line) for path in files for line in path.read_bytes().splitlines()]
    assert sorted(found, key=lambda row: row["id"]) == [
        row | {"answer": library_answer(model, [user(row["prompt"])], max_tokens=4)} for row in rows
    ]
