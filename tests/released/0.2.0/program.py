"""A program for trueno 0.2.0, on which it passes. It must never change. Its argument is a model."""

import asyncio
import json
import sys

import httpx
import numpy as np
import onnx.parser

import trueno

device = trueno.open_device(activations="f32")


def handles_act_as_arrays():
    batch = trueno.GpuCommandBatch(device)
    x = batch.upload(np.array([[3, -2, 1]]))
    y = np.where(x > 0, np.sort(x)[:, ::-1], 0).cumsum(1)
    batch.execute_sync([y])
    assert y.dtype == "f32" and batch.read_sync(y).tolist() == [[3, 3, 1]]


def a_function_is_traced():
    def step(values, levels, k):
        values[values < 0] = 0
        counts = np.zeros(3)
        np.add.at(counts, levels, values)
        return counts, np.argsort(counts)[:k]

    values = np.array([1.0, -5, 2, 4])
    counts, order = trueno.jit(step, device=device)(values, np.array([2, 0, 2, 1]), 2)
    assert (counts.dtype, order.dtype, values[1]) == (np.float64, np.int64, 0)
    assert (counts.tolist(), order.tolist()) == ([0, 4, 3], [0, 2])


def a_network_runs():
    text = '<ir_version: 9, opset_import: ["" : 18]> f (float[n] x) => (float[n] y) { y = Relu(x) }'
    with trueno.onnx.load(onnx.parser.parse_model(text), device) as net:
        assert str(net.inputs[0]) == "x: float32[n]"
        assert net.run_sync({"x": [1, -2]})["y"].tolist() == [1, 0]


async def a_model_follows_its_options(model):
    chat = [{"role": "user", "content": "Hello"}]
    done = await model.generate(chat, max_tokens=6, logprobs=1)
    guessed = await model.generate(chat, max_tokens=6, speculate="lookup")
    assert guessed.tokens == done.tokens == [each.token for each in done.logprobs]
    (score,) = await model.score(chat, [done.tokens])
    assert abs(score - sum(each.logprob for each in done.logprobs)) < 1e-2
    assert json.loads((await model.generate(chat, json_schema={"const": [7]})).text) == [7]
    place = {"type": "object", "properties": {"city": {"const": "Lima"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": place}}]
    (call,) = (await model.generate(chat, tools=tools, tool_choice="weather")).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Lima"})


async def a_server_answers(model):
    app = trueno.serve.app({"chat": model}, "key", defaults={"chat": {"temperature": 0}})
    settings = {"base_url": "http://localhost", "headers": {"Authorization": "Bearer key"}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), **settings) as client:
        chat = [{"role": "user", "content": "Hello"}]
        reply = await client.post("/v1/chat/completions", json={"messages": chat, "max_tokens": 4})
        expected = await model.generate(chat, max_tokens=4)
        assert reply.json()["choices"][0]["message"]["content"] == expected.text
        reply = await client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 4})
        assert reply.json()["usage"]["completion_tokens"] == 4
        assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 1024
        for route in ("/v1/models/chat", "/health", "/metrics"):
            assert (await client.get(route)).status_code == 200
        for route in ("/v1/embeddings", "/v1/rerank"):  # They exist, but this is no encoder.
            assert (await client.post(route, json={"model": "chat"})).status_code == 400


handles_act_as_arrays()
a_function_is_traced()
a_network_runs()
with trueno.llm.load(sys.argv[1], device, context=1024, kv_dtype="f32", max_sequences=2) as model:
    asyncio.run(a_model_follows_its_options(model))
    asyncio.run(a_server_answers(model))
print("passed")
