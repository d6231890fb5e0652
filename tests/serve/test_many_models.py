"""Models are loaded when they are asked for, and unloaded when memory is short."""

import asyncio
import random
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import psutil
import pytest

from tests.cli.conftest import own_cache  # noqa: F401
from tests.cli.support import PATIENCE, user
from tests.llm.encoders import save
from tests.serve.support import AUTHORIZED, serving
from trueno.cli import main
from trueno.core.errors import MissingFileError, OutOfMemoryError
from trueno.llm.inspection import inspect
from trueno.llm.model import Model
from trueno.llm.synthetic import ModelShape, write_random_model
from trueno.serve.errors import Refusal
from trueno.serve.models import Models, Served


class Memory:
    """It holds `capacity` models, and notes what happens to them."""

    def __init__(self, capacity, names, is_estimated=True):
        self.capacity, self.is_estimated = capacity, is_estimated
        self.held, self.events = set(), []
        self.offers = {name: PretendOffer(name, self) for name in names}
        self.models = Models(lambda: self.offers)

    async def ask(self, name, until=None):
        async with self.models.use(name, Model) as served:
            await (until.wait() if until else asyncio.sleep(0))
            assert served.name in self.held


@dataclass
class PretendOffer:
    name: str
    memory: Memory
    kind = Model
    fault = None

    def fits_now(self):
        return not self.memory.is_estimated or len(self.memory.held) < self.memory.capacity

    @contextmanager
    def open(self):
        if self.fault or len(self.memory.held) == self.memory.capacity:
            raise self.fault or OutOfMemoryError("full")
        self.memory.held.add(self.name)
        self.memory.events.append(f"+{self.name}")
        yield Served(self.name, object(), {})
        self.memory.held.remove(self.name)
        self.memory.events.append(f"-{self.name}")


@pytest.mark.parametrize("is_estimated", [True, False])
async def test_the_idle_model_that_was_used_longest_ago_makes_room(is_estimated):
    memory = Memory(2, "abc", is_estimated)
    for name in "abac":
        await memory.ask(name)
    assert memory.events == ["+a", "+b", "-b", "+c"]
    busy = asyncio.create_task(memory.ask("a", until := asyncio.Event()))
    await memory.ask("c")
    await memory.ask("b")
    until.set()
    await busy
    assert memory.events[4:] == ["-c", "+b"]


async def test_a_busy_model_finishes_its_requests_and_takes_no_new_ones_before_it_leaves():
    memory, until = Memory(1, "ab"), asyncio.Event()
    await memory.ask("a")
    requests = [asyncio.create_task(memory.ask("a", until))]
    requests += [asyncio.create_task(memory.ask("b")) for _ in range(3)]
    while memory.models.loaded:
        await asyncio.sleep(0.001)
    requests.append(asyncio.create_task(memory.ask("a")))
    await asyncio.sleep(0.01)
    assert memory.events == ["+a"]
    until.set()
    await asyncio.gather(*requests)
    assert memory.events == ["+a", "-a", "+b", "-b", "+a"]


async def test_a_model_that_fails_to_load_is_refused_without_its_path_and_tried_again():
    memory = Memory(1, "a")
    memory.offers["a"].fault = MissingFileError("no such file: /home/someone/a.gguf")
    with pytest.raises(Refusal, match="cannot load the model 'a'") as refused:
        await memory.ask("a")
    assert "someone" not in str(refused.value)
    memory.offers["a"].fault = None
    await memory.ask("a")


@pytest.mark.parametrize("seed", range(20))
async def test_whoever_comes_and_goes_every_request_that_stays_is_served(seed):
    rng = random.Random(seed)
    memory, requests = Memory(rng.randint(1, 2), "abcd", rng.random() < 0.5), []
    for _ in range(40):
        requests.append(asyncio.create_task(memory.ask(rng.choice("abcd"))))
        await asyncio.sleep(rng.choice([0, 0, 0.001]))
        if rng.random() < 0.3:
            rng.choice(requests).cancel()
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert all(x is None or isinstance(x, asyncio.CancelledError) for x in outcomes)
    for name in "abcd":
        await memory.ask(name)
    memory.models.close()
    assert not memory.held


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, headers=AUTHORIZED, timeout=PATIENCE)


def cards(server):
    listed = httpx.get(f"{server.url}/v1/models", headers=AUTHORIZED).json()["data"]
    return {card["id"]: card for card in listed}


def test_with_no_model_named_every_pulled_one_is_offered_with_its_own_options(tmp_path):
    chat = write_random_model(tmp_path / "chat.gguf")
    save(tmp_path / "embedder")
    for source in (chat, tmp_path / "embedder"):
        assert main(["pull", str(source)]) == 0
    flags = ("--context", 8192, "--truncate", "--set", "chat", "context=96")
    with serving(tmp_path, *flags, "--set", "chat", "max-tokens=3") as server:
        assert [card["loaded"] for card in cards(server).values()] == [False, False]
        answer = post(server, "/v1/chat/completions", messages=[user("Hi")], ignore_eos=True)
        assert answer.json()["usage"]["completion_tokens"] == 3
        assert post(server, "/v1/embeddings", input="a " * 999).status_code == 200
        assert post(server, "/v1/embeddings", input="a " * 999, truncate=False).status_code == 400
        assert cards(server)["chat"]["max_model_len"] == 96

        for name in (str(chat), "acme/model", "../chat"):
            assert post(server, "/v1/completions", model=name, prompt="a").status_code == 404
        assert main(["pull", str(chat), "--name", "later"]) == 0
        assert not cards(server)["later"]["loaded"]


def test_each_named_model_takes_what_it_can_of_the_flags(tmp_path):
    save(tmp_path / "embedder")
    models = write_random_model(tmp_path / "chat.gguf"), tmp_path / "embedder"
    with serving(tmp_path, *models, "--context", 8192, "--quantize", "q8_0") as server:
        contexts = [card["max_model_len"] for card in cards(server).values()]
        assert contexts == [8192, inspect(models[1]).blueprint.trained_context]
        assert "chat (context 8,192)" in server.log.read_text()


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        (("other", "context=9"), "no model is called 'other'"),
        (("chat", "context"), "takes OPTION=VALUE"),
        (("chat", "colour=red"), "unknown option 'colour'"),
        (("chat", "temperature=hot"), "temperature"),
    ],
)
def test_a_slip_in_a_models_options_is_found_before_any_download(capsys, assignment, cause):
    assert main(["serve", "chat=missing.gguf", "--port", "0", "--set", *assignment]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
async def test_two_models_that_do_not_fit_together_bear_a_load_in_flat_memory(
    tmp_path, monkeypatch
):
    shape = ModelShape("llama", 8, 1024, 4096, 16, 4, 64, 8192)
    paths = [write_random_model(tmp_path / f"{name}.gguf", shape) for name in "ab"]
    need = inspect(paths[0], 256).need
    monkeypatch.setenv("TRUENO_MEMORY_LIMIT", str(round(1.8 * (need.weights + need.state))))
    bodies = {
        "/v1/chat/completions": {"messages": [user("Hi")], "max_tokens": 8},
        "/v1/messages": {"messages": [user("Hi")], "max_tokens": 8},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    }
    rng, statuses, resident = random.Random(1), Counter(), []

    async def ask(client):
        for _ in range(4):
            route = rng.choice(list(bodies))
            body = bodies[route] | {"model": rng.choice("ab"), "stream": rng.random() < 0.5}
            response = await client.post(route, json=body)
            assert '"error": {' not in response.text or response.status_code != 200
            statuses[response.status_code] += 1

    with serving(
        tmp_path, *paths, "--context", 256, "--max-sequences", 2, "--max-queue", 3
    ) as server:
        settings = {"base_url": server.url, "headers": AUTHORIZED, "timeout": 5 * PATIENCE}
        async with httpx.AsyncClient(**settings) as client:
            for _ in range(6):
                await asyncio.gather(*(ask(client) for _ in range(12)))
                assert sum(card["loaded"] for card in cards(server).values()) == 1
                resident.append(psutil.Process(server.process.pid).memory_info().rss)
        swaps = len(re.findall("unloaded", server.log.read_text()))
    assert statuses.keys() <= {200, 429} and statuses[200] > statuses[429] and swaps >= 12
    # A model that stayed behind at each swap would add its whole size.
    assert resident[-1] - resident[1] < need.weights
