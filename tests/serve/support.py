"""`trueno serve` in a process of its own, on the loopback address."""

import json
import re
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Literal, NamedTuple

import httpx
import openai
import pydantic
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.support import ON_CPU, PATIENCE, started

KEY = "key-of-this-test"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "São Paulo"]
    rain: bool


class Server(NamedTuple):
    process: Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, key=KEY, **settings):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, **settings)

    def metric(self, name, **labels):
        text = httpx.get(f"{self.url}/metrics", headers=AUTHORIZED).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def failing_stream(self, route, request, tokenizer):
        """The events of a reply whose second token is both required and banned."""
        (banned,) = tokenizer.encode("~")
        request = request | {"stream": True, "regex": "x~", "logit_bias": {banned: "NEVER"}}
        body = json.dumps(request).replace('"NEVER"', "-1e999")
        headers = AUTHORIZED | {"Content-Type": "application/json"}
        response = httpx.post(self.url + route, content=body, headers=headers, timeout=PATIENCE)
        named = re.findall(r"event: (.*)\ndata: (.*)\n\n", response.text)
        assert all(json.loads(data)["type"] == name for name, data in named)
        return [json.loads(data) for _, data in named]

    def is_idle(self):
        busy = self.metric("trueno_running") + self.metric("trueno_waiting")
        return not busy and self.metric("trueno_free_pages") == self.metric("trueno_pages")


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@contextmanager
def serving(folder, *arguments):
    log, variables = folder / "server.log", {"TRUENO_API_KEY": KEY}
    command = ("serve", *arguments, "--port", 0, *ON_CPU)
    with log.open("wb") as sink, started(*command, variables=variables, stderr=sink) as process:

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r"at http://127.0.0.1:(\d+)/v1", log.read_text())

        yield Server(process, int(eventually(announced)[1]), log)
