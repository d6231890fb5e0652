"""A model that was trained to call tools does so unprompted, through its own template."""

import asyncio

import pytest
from filelock import FileLock

import trueno
from tests.support import targets
from tests.support.models import FOLDER, checkpoint
from trueno.llm.convert.weights import convert

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
GRANITE = "ibm-granite/granite-4.0-350m"


def granite_file():
    path, folder = FOLDER / "granite-4.0-350m-q8_0.gguf", checkpoint(GRANITE)
    with FileLock(path.with_suffix(".lock")):
        return path if path.exists() else convert(folder, path, "q8_0")


@pytest.mark.slow
async def test_no_call_that_granite_opens_comes_back_as_text():
    fields = {"path": {"type": "string"}, "content": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    write = {"name": "write_file", "description": "Write a file", "parameters": schema}
    ask = 'Write the JSON {"a": ["b"]} to the file a.json.'
    options = {"tools": [{"type": "function", "function": write}], "max_tokens": 80}
    chat = [{"role": "user", "content": ask}]
    with trueno.llm.load(granite_file(), targets.shared_device("cpu"), context=512) as model:
        await model.generate(chat, **options | {"max_tokens": 1})  # The others share its prompt.
        tries = await asyncio.gather(
            *(model.generate(chat, temperature=1, seed=seed, **options) for seed in range(100))
        )
        opened = [done for done in tries if "<tool_call>" in model.tokenizer.decode(done.tokens)]
    called = [done for done in opened if done.tool_calls]
    print(f"{len(opened)} opened a call, and {len(called)} finished one")
    assert len(called) >= 80
    for done in opened:
        assert "tool_call" not in done.text and '"arguments"' not in done.text
        assert done.tool_calls or len(done.tokens) == 80


@pytest.mark.slow
def test_granite_calls_a_tool_and_uses_its_result():
    import transformers

    folder = checkpoint(GRANITE)
    chat = [{"role": "user", "content": "What is the weather in Lima?"}]
    with trueno.llm.load(granite_file(), targets.shared_device("cpu"), context=512) as model:
        done = model.generate_sync(chat, tools=TOOLS, max_tokens=40)
        (call,) = done.tool_calls
        assert (call.name, call.arguments, done.text) == ("get_weather", {"city": "Lima"}, "")

        function = {"name": call.name, "arguments": call.arguments}
        chat += [
            {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
            {"role": "tool", "content": '{"celsius": 23}'},
        ]
        answer = model.generate_sync(chat, tools=TOOLS, max_tokens=20)
        assert "23" in answer.text and not answer.tool_calls
        expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            chat, TOOLS, add_generation_prompt=True, return_dict=False
        )
        assert model.tokenizer.encode_prompt(chat, tools=TOOLS) == expected
