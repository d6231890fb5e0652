"""Tokens a second, through the calls that users make."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from trueno.backends.selection import open_device
from trueno.bench.plan import ModelFile, Plan, Scale
from trueno.bench.report import Engine, Figure, Skipped, or_skipped
from trueno.bench.timing import seconds_of, steady_seconds, timed_waits, warm_median
from trueno.llm.engine.pages import pages_for
from trueno.llm.engine.plans import StepShape
from trueno.llm.engine.requests import Chunk, Request
from trueno.llm.engine.sampling import Sampler, Sampling
from trueno.llm.engine.scheduler import ScheduledStep
from trueno.llm.loading import load
from trueno.llm.model import Model, Options, engine_of
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.profile import Profile
from trueno.runtime.program import Program
from trueno.runtime.split import SplitPlan

_AS_LOADED = ("decode", "prompt", "sequences", "host")
#: The section, the field of `Config` that it switches, and what the table calls that.
_SWITCHES = (("fusion", "fuse", "fusion"), ("replay", "graph_replay", "graph replay"))
SECTIONS = (*_AS_LOADED, "context", *(section for section, _, _ in _SWITCHES))
RATE = "tokens/s"
_GREEDY: Options = {}
SAMPLED: Options = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 0}


def prompt_name(tokens: int) -> str:
    return f"prompt of {tokens}"


def sequences_name(count: int) -> str:
    return f"{count} sequence{'s' * (count > 1)}"


def measure(device: Device, plan: Plan) -> Iterator[Figure | Skipped]:
    for file in plan.models:
        what = f"{file.name} on {device.info}"
        if plan.wants(*_AS_LOADED):
            yield from or_skipped(what, _as_loaded(device, file, plan))
        if plan.wants("context"):
            yield from or_skipped(f"long contexts of {what}", _contexts(device, file, plan.scale))
        for switch in _SWITCHES if file is plan.models[0] else ():
            if not plan.wants(switch[0]):
                continue
            if switch[0] == "replay" and device.info.backend != "cuda":
                yield Skipped(f"graph replay on {device.info.backend}", "only CUDA has graphs")
            else:
                yield from or_skipped(what, _on_and_off(device, file, plan.scale, *switch))


def profile_step(device: Device, file: ModelFile, context: int = 128) -> Profile:
    with load(file.path, device) as model:
        decode_step(model, min(context, model.context))()
        plan = engine_of(model).runner.plan_of(StepShape(1))
        assert not isinstance(plan, SplitPlan), "a model that is given one device stays on it"
        return Program(plan).profile()


def decode_step(model: Model, context: int) -> Callable[[], object]:
    """Start the last step of a context. Its cost does not depend on what the cache holds."""
    return lone_step(model, context - 1, 1)


def lone_step(model: Model, position: int, tokens: int) -> Callable[[], object]:
    """Start a step of one chunk, behind the back of the scheduler, which must be idle."""
    runner, end = engine_of(model).runner, position + tokens
    request = Request([0] * end, end, end - 1)
    request.sampler = Sampler(Sampling(seed=0))
    sizes = [min(pages_for(end), runner.budget.pages(window)) for window in runner.budget.windows]
    pages = [np.arange(pages_for(end), dtype=np.int32) % size for size in sizes]
    step = ScheduledStep(allocated=sizes)
    step.append(Chunk(request, [0] * tokens, position, row=0, draws=1, draw_row=0, pages=pages))
    worker = executor_of(model.device).worker
    return partial(worker.call, worker.call(runner.submit, runner.prepare(step)))


class _Runner:
    def __init__(self, model: Model, scale: Scale) -> None:
        self._model, self._scale = model, scale
        self._rng = np.random.default_rng(0)

    def prompt_rate(self, tokens: int) -> float:
        def seconds() -> float:
            prompt = self._new_prompt(tokens)
            return seconds_of(lambda: self._model.generate_sync(prompt, max_tokens=1))

        return tokens / warm_median(seconds, self._scale.samples)

    def decode_rate(self, sequences: int = 1) -> float:
        async def rate() -> float:
            streams = (self._arrivals(_GREEDY) for _ in range(sequences))
            return joint_rate(await asyncio.gather(*streams))

        return warm_median(lambda: asyncio.run(rate()), self._scale.samples)

    def host_seconds(self, sequences: int, options: Options) -> float:
        async def decode() -> None:
            await asyncio.gather(*(self._arrivals(options) for _ in range(sequences)))

        def seconds() -> float:
            with timed_waits(self._model.device) as waits:
                asyncio.run(decode())
            # A software adapter sometimes takes the host's core, which a mean would count.
            return statistics.median(began - ended for (_, ended), (began, _) in pairwise(waits))

        return warm_median(seconds, self._scale.samples)

    async def _arrivals(self, options: Options) -> list[float]:
        count = self._scale.decode_tokens + 1
        options = {**options, "max_tokens": count, "ignore_eos": True}
        pieces = self._model.stream(self._new_prompt(1), **options)
        return [time.perf_counter() async for _ in pieces]

    def _new_prompt(self, tokens: int) -> list[int]:
        """Never the same twice, or its pages would be found in the pool."""
        ids: list[int] = self._rng.integers(self._model.tokenizer.vocab_size, size=tokens).tolist()
        return ids


def joint_rate(streams: Sequence[Sequence[float]]) -> float:
    """Tokens a second, from their arrival times, once the last prompt is done."""
    start = max(times[0] for times in streams)
    decoded = [arrival for times in streams for arrival in times[1:] if arrival >= start]
    return len(decoded) / (max(decoded) - start)


def _as_loaded(device: Device, file: ModelFile, plan: Plan) -> Iterator[Figure]:
    def figure(section: str, name: str, value: float, unit: str = RATE) -> Figure:
        return Engine.of(device).figure(section, file.name, name, value, unit)

    with load(file.path, device) as model:
        runner = _Runner(model, plan.scale)
        if plan.wants("decode"):
            yield figure("decode", "decode", runner.decode_rate())
        for tokens in plan.scale.prompts if plan.wants("prompt") else ():
            yield figure("prompt", prompt_name(tokens), runner.prompt_rate(tokens))
        alone = None
        for count in plan.scale.sequences if plan.wants("sequences") else ():
            found = figure("sequences", sequences_name(count), runner.decode_rate(count))
            yield found.against(alone.value, "one") if alone else found
            alone = alone or found
        if plan.wants("host"):
            most = max(plan.scale.sequences)
            for count, unit in ((1, "token"), (most, f"step of {sequences_name(most)}")):
                greedy, sampled = (
                    runner.host_seconds(count, way) * 1e3 for way in (_GREEDY, SAMPLED)
                )
                yield figure("host", f"host time per {unit}", greedy, "ms")
                found = figure("host", f"host time per {unit}, sampled", sampled, "ms")
                yield found.against(greedy, "greedy")


def _contexts(device: Device, file: ModelFile, scale: Scale) -> Iterator[Figure]:
    with load(file.path, device, context=max(scale.contexts)) as model:
        for context in scale.contexts:
            seconds = steady_seconds(partial(decode_step, model, context), scale.samples)
            name = f"decode at context {context:,}"
            yield Engine.of(device).figure("context", file.name, name, 1 / seconds, RATE)


def _on_and_off(
    device: Device, file: ModelFile, scale: Scale, section: str, field: str, label: str
) -> Iterator[Figure]:
    def figure(state: str) -> Figure:
        with open_device(device.config, **{field: state}) as other, load(file.path, other) as model:
            rate = _Runner(model, scale).decode_rate()
        return Engine.of(device).figure(section, file.name, f"decode, {label} {state}", rate, RATE)

    yield (off := figure("off"))
    yield figure("on").against(off.value, "off")
