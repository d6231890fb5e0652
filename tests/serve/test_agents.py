"""Agent frameworks on their defaults, with a model that was trained to call tools."""

import pydantic
import pytest

from tests.llm.test_real_tools import granite_file
from tests.serve.support import KEY, serving

pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Lima?"


@pytest.fixture(scope="module")
def granite_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    with serving(folder, f"granite={granite_file()}", "--context", 1024) as running:
        yield running


@pytest.fixture
def asked(granite_server, monkeypatch, no_vendors_settings):
    """The cities that the tool was called for. The frameworks are imported only after this."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("LOGFIRE_SEND_TO_LOGFIRE", "false")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{granite_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return []


@pytest.fixture
def get_weather(asked):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "23 degrees and sunny"

    return get_weather


async def test_the_agents_sdk_finishes_a_task(asked, get_weather):
    import agents

    agents.set_tracing_disabled(True)
    # The default temperature is 1, and a seed keeps the test the same.
    seeded = agents.ModelSettings(extra_body={"seed": 1})
    agent = agents.Agent(
        "Weather", tools=[agents.function_tool(get_weather)], model_settings=seeded
    )
    result = await agents.Runner.run(agent, QUESTION)
    assert "Lima" in asked[0] and "23" in result.final_output
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    assert "23" in streamed.final_output


class Report(pydantic.BaseModel):
    city: str
    degrees: int


async def test_pydantic_ai_finishes_a_task(asked, get_weather, granite_server):
    from pydantic_ai import Agent

    before = granite_server.metric("trueno_requests_total", route="/v1/responses")
    agent = Agent("openai:granite", tools=[get_weather], model_settings={"extra_body": {"seed": 1}})
    assert "23" in (await agent.run(QUESTION)).output and "Lima" in asked[0]
    assert granite_server.metric("trueno_requests_total", route="/v1/responses") >= before + 2
    report = await agent.run("In Lima it is 23 degrees. Report that.", output_type=Report)
    assert report.output.degrees == 23
