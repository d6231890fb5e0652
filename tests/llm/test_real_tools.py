"""A model that was trained to call tools does so unprompted, through its own template."""

import pytest
import transformers

import trueno
from tests.support import targets
from tests.support.models import checkpoint
from trueno.llm.convert.weights import convert

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.mark.slow
def test_granite_calls_a_tool_and_uses_its_result(tmp_path):
    folder = checkpoint("ibm-granite/granite-4.0-350m")
    chat = [{"role": "user", "content": "What is the weather in Lima?"}]
    path = convert(folder, tmp_path / "granite.gguf")
    with trueno.llm.load(path, targets.shared_device("cpu"), context=512) as model:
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
