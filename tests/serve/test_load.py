"""64 clients make 1,000 requests: some leave early, some are malformed, some read slowly."""

import asyncio
import json
import random
import time
from collections import Counter

import psutil

from tests.cli.support import user
from tests.llm.small import small
from tests.serve.support import KEY, eventually, serving

CLIENTS, REQUESTS = 64, 1000
KINDS = {"leaves": 33, "malformed": 10, "slow": 7, "schema": 10, "whole": 20, "streamed": 20}


async def connect(server, method, route, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = (
        f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return reader, writer, head.encode() + body


async def visit(server, kind, rng):
    """The status, or None for a client that didn't stay for it."""
    request = {"messages": [user("word " * rng.randrange(1, 20))], "max_tokens": 8}
    request["stream"] = kind in ("slow", "streamed") or (kind == "leaves" and rng.random() < 0.7)
    if kind == "leaves":
        request |= {"max_tokens": 4000, "ignore_eos": True}
    if kind == "schema":
        request["json_schema"] = {"type": "integer", "minimum": rng.randrange(999)}
    body = json.dumps(request).encode()
    if kind == "malformed":
        body = rng.choice([body[:-3], b"[" * 9999, body.replace(b"user", b"nobody")])
    reader, writer, message = await connect(server, "POST", "/v1/chat/completions", body)
    try:
        writer.write(message[:-20] if kind == "leaves" and rng.random() < 0.2 else message)
        if kind == "leaves":
            await asyncio.sleep(rng.choice([0, 0.02, 0.3]))
            return None
        answer = b""
        while part := await reader.read(256 if kind == "slow" else 2**16):
            answer += part
            await asyncio.sleep(0.03 * (kind == "slow"))
    finally:
        writer.close()
    status = int(answer.split()[1])
    if status == 200:
        assert (b"data: [DONE]" if request["stream"] else b'"usage"') in answer
        assert b'"error"' not in answer
    assert status in ((400,) if kind == "malformed" else (200, 429))
    return status


async def crowd(server, requests, seed):
    rng, statuses, waits = random.Random(seed), Counter(), []
    kinds = iter(rng.choices(list(KINDS), list(KINDS.values()), k=requests))

    async def client():
        for kind in kinds:
            status = await visit(server, kind, rng)
            statuses[status] += 1
            await asyncio.sleep(0.2 * (status == 429))

    everyone = asyncio.gather(*(client() for _ in range(CLIENTS)))
    while not everyone.done():
        asked = time.monotonic()
        reader, writer, message = await connect(server, "GET", "/health")
        writer.write(message)
        assert (await reader.read()).startswith(b"HTTP/1.1 200")
        writer.close()
        waits.append(time.monotonic() - asked)
        await asyncio.wait([everyone], timeout=0.05)
    await everyone
    eventually(server.is_idle)
    return statuses, max(waits)


async def test_under_load_all_are_answered_or_refused_and_nothing_is_kept(tmp_path):
    limits = "--max-sequences", 16, "--max-queue", 24, "--cache-tokens", 4096
    with serving(tmp_path, small(tmp_path), *limits) as server:
        process = psutil.Process(server.process.pid)
        await crowd(server, 300, seed=0)
        memory, files = process.memory_info().rss, process.num_fds()
        statuses, longest_wait = await crowd(server, REQUESTS, seed=1)
        growth = process.memory_info().rss - memory
        print(f"{dict(statuses)}, /health within {longest_wait:.2f} s, {growth / 1e6:+.1f} MB")
        assert statuses.total() == REQUESTS and statuses[200] > 100
        assert longest_wait < 10 and growth < 20e6
        eventually(lambda: process.num_fds() <= files + 2)
    assert "Traceback" not in server.log.read_text() and "Error" not in server.log.read_text()
