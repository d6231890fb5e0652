"""The `Model` that `load` returns."""

import re
import reprlib
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, closing
from dataclasses import fields, replace
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypedDict, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidTypeError, InvalidValueError, StateError
from trueno.core.numbers import whole_number
from trueno.llm.engine.engine import Engine
from trueno.llm.engine.pictures import PromptPictures
from trueno.llm.engine.requests import Generation, GuessSource, Logits, Request, Scoring
from trueno.llm.engine.sampling import Sampling
from trueno.llm.engine.scheduler import ModelStats
from trueno.llm.placement.layout import Layout
from trueno.llm.text.abandonment import check_wanted, in_thread
from trueno.llm.text.branches import branch_points
from trueno.llm.text.grammars import KINDS, Grammars
from trueno.llm.text.lengths import TooLongError
from trueno.llm.text.messages import Message, picture_parts
from trueno.llm.text.prompts import Framed, frame, reply_rules
from trueno.llm.text.reader import Reader
from trueno.llm.text.results import Completion, Piece
from trueno.llm.text.spelling import continuation_ids
from trueno.llm.text.tokenizer import Prompt, Tokenizer

DEFAULT_MAX_TOKENS = 256
#: Continuations that `score` has in the queue at once.
_SCORED_TOGETHER = 64
#: Our options, by their names under `general.sampling` in a GGUF file.
_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

Continuations = Sequence[str | Sequence[int]]
Tokens = Iterable[SupportsIndex] | Sequence[Message]
R = TypeVar("R", bound=Request)


class ChatOptions(TypedDict, total=False):
    """The keywords that change how messages become a prompt."""

    #: In OpenAI's form.
    tools: Sequence[Mapping[str, Any]] | None
    #: Variables for the chat template, such as `enable_thinking`.
    template: Mapping[str, Any] | None
    #: Go on from the last message, which is an assistant's.
    continue_final_message: bool


class Options(ChatOptions, total=False):
    """The keywords of `generate` and `stream`. Without any, decoding is greedy."""

    #: 256 unless given. None runs to the end of the context.
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    #: Go on past end tokens.
    ignore_eos: bool
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    #: Report each token's logprob, and those of this many of the likeliest.
    logprobs: int | None
    #: "auto" for the best that this model has, "mtp", "lookup", or a smaller model.
    speculate: "Literal['auto', 'mtp', 'lookup'] | Model | None"
    #: At most one of these three. A schema may also be a Pydantic model.
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    #: Lark or GBNF.
    grammar: str | None
    #: "auto", "none", "required", or one tool: its name, or OpenAI's form.
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    #: Leave the reasoning out of `text`, as tools and constraints do anyway.
    split_reasoning: bool
    #: After this many tokens of reasoning, the model is made to start its answer.
    max_reasoning_tokens: int | None
    #: Control tokens in a text prompt count as tokens.
    special: bool
    #: The text after the gap that the model is to fill. The prompt is the text before it.
    suffix: str | None


class Model:
    """A language model on a device. Calls from any tasks and threads share its decode steps."""

    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        layout: Layout,
        engine: Engine,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.tokenizer, self.context = name, tokenizer, layout.budget.context
        #: The first of `devices`.
        self.device = engine.device
        #: Those that hold a part of it, in the order in which they were filled.
        self.devices = layout.devices
        #: Which weights and state lie where, and their sizes. Print it for a table.
        self.placement = layout.placement
        #: The sampling options that the model's files suggest. They apply only if passed on.
        self.recommended: dict[str, Any] = {
            option: value
            for key, option in _RECOMMENDED.items()
            if (value := (metadata or {}).get(f"general.sampling.{key}")) is not None
        }
        self._grammars = Grammars(tokenizer)
        self._open_engine: Engine | None = engine

    @property
    def stats(self) -> ModelStats:
        return self._engine.stats

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue text, token ids, or chat messages. Cancelling it frees its pages."""
        # A grammar is slow to compile, and a picture to read.
        has_pictures = isinstance(prompt, list | tuple) and picture_parts(prompt)
        if has_pictures or any(options.get(name) for name in (*KINDS, "tools")):
            job = await in_thread(lambda: prepare(self, prompt, options))
        else:
            job = prepare(self, prompt, options)
        async with aclosing(job.stream()) as pieces:
            return job.completion([piece async for piece in pieces])

    def generate_sync(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        job = prepare(self, prompt, options)
        with closing(job.stream_sync()) as pieces:
            return job.completion(list(pieces))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Piece, None]:
        """A piece for each token. Closing or dropping the stream stops the generation."""
        return prepare(self, prompt, options).stream()

    def stream_sync(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> Generator[Piece, None, None]:
        return prepare(self, prompt, options).stream_sync()

    async def score(
        self, prompt: Prompt, continuations: Continuations, **options: Unpack[ChatOptions]
    ) -> list[float]:
        """The summed logprob of each text, or list of ids, after `prompt`, which is shared."""
        scores = []
        for requests in self._scorings(prompt, continuations, options):
            async with AsyncExitStack() as stack:
                streams = [self._engine.stream(request) for request in requests]
                for stream in streams:
                    stack.push_async_callback(stream.aclose)
                scores += [sum(await anext(stream)) for stream in streams]
        return scores

    def score_sync(
        self, prompt: Prompt, continuations: Continuations, **options: Unpack[ChatOptions]
    ) -> list[float]:
        scores = []
        for requests in self._scorings(prompt, continuations, options):
            with ExitStack() as stack:
                streams = [
                    stack.enter_context(closing(self._engine.stream_sync(r))) for r in requests
                ]
                scores += [sum(next(stream)) for stream in streams]
        return scores

    async def logits(self, ids: Tokens, chunk: int = 1) -> NDArray[np.float32]:
        """(len(ids), vocabulary) from an empty context, at most `chunk` tokens a step.

        Messages stand for the tokens of their prompt.
        """
        return self._stacked([rows async for rows in self._logits(ids, chunk).stream()])

    def logits_sync(self, ids: Tokens, chunk: int = 1) -> NDArray[np.float32]:
        return self._stacked(list(self._logits(ids, chunk).stream_sync()))

    def close(self) -> None:
        """Fail the requests that are under way, and free the model's memory on the device."""
        engine, self._open_engine = self._open_engine, None
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        devices = " and ".join(str(device.info) for device in self.devices)
        return f"Model({self.name!r}, context {self.context}, on {devices})"

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise StateError("the model is closed")
        return self._open_engine

    def _room_after(self, length: int) -> int:
        if length > self.context:
            advice = "shorten it, or load the model with a larger context"
            raise TooLongError("the prompt", f"{length} tokens", self.context, advice)
        return self.context - length

    def _logits(self, ids: Tokens, chunk: int) -> "Job":
        if whole_number("chunk", chunk) < 1:
            raise InvalidValueError(f"chunk must be at least 1, not {chunk}")
        if isinstance(ids, list) and ids and isinstance(ids[0], Mapping):
            framed = frame(self.tokenizer, ids, {}, self.context)
        else:
            framed = Framed(self.tokenizer.check_ids(cast(Any, ids)), None, False, None)
        self._room_after(len(framed.ids))
        if not framed.ids:
            return Job(self._engine, None, [])
        request = Logits(framed.ids, chunk, self.tokenizer.vocab_size)
        return Job(self._engine, self._with_pictures(request, framed), framed.ids)

    def _with_pictures(self, request: R, prompt: Framed) -> R:
        if tower := self._engine.runner.tower:
            request.pictures = PromptPictures(prompt.pictures, tower.projector)
        return request

    def _stacked(self, results: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        return results[0] if results else np.zeros((0, self.tokenizer.vocab_size), np.float32)

    def _scorings(
        self, prompt: Prompt, continuations: Continuations, options: ChatOptions
    ) -> Iterator[list[Scoring]]:
        _check_names(options, ChatOptions)
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise InvalidTypeError(
                f"continuations must be a list of texts, not {reprlib.repr(continuations)}"
            )
        tokenizer = self.tokenizer
        framed = frame(tokenizer, prompt, options, self.context)
        endings = [
            continuation_ids(tokenizer, one) if isinstance(one, str) else tokenizer.check_ids(one)
            for one in continuations
        ]
        if [] in endings:
            raise InvalidValueError(f"continuation {endings.index([])} is empty")
        self._room_after(len(framed.ids) + max(map(len, endings), default=0))
        for start in range(0, len(endings), _SCORED_TOGETHER):
            together = endings[start : start + _SCORED_TOGETHER]
            yield [self._with_pictures(Scoring(framed.ids, ending), framed) for ending in together]

    def _guess_sources(self, speculate: object) -> list[GuessSource]:
        if not isinstance(speculate, Model):
            return self._engine.guess_sources(speculate)
        ours, theirs = self.tokenizer, speculate.tokenizer
        # A sample is enough: guesses are checked, so a wrong vocabulary only wastes time.
        tokens = set(range(0, min(ours.vocab_size, theirs.vocab_size), 97)) - ours.control_ids
        if sum(ours.token_bytes(t) != theirs.token_bytes(t) for t in tokens) > len(tokens) // 50:
            raise InvalidValueError(f"speculate: {speculate.name} has another vocabulary")
        return self._engine.guess_sources(speculate._engine)


class Job(NamedTuple):
    """A request that is checked and tokenized. It starts when one of its streams is made."""

    engine: Engine
    #: None if there is nothing to compute.
    request: Request | None
    prompt: list[int]
    has_logprobs: bool = False

    def stream(self) -> AsyncGenerator[Any, None]:
        return self.engine.stream(self.request) if self.request else _nothing()

    def stream_sync(self) -> Generator[Any, None, None]:
        return self.engine.stream_sync(self.request) if self.request else _nothing_sync()

    def completion(self, pieces: Sequence[Piece]) -> Completion:
        return Completion.of(pieces, len(self.prompt), self.has_logprobs)


def engine_of(model: Model) -> Engine:
    return model._engine


def prepare(model: Model, prompt: Prompt, options: Mapping[str, Any]) -> Job:
    """The slow part of starting a generation, which any thread may do."""
    return prepare_choices(model, prompt, options, 1)[0]


def prepare_choices(
    model: Model, prompt: Prompt, options: Mapping[str, Any], choices: int
) -> list[Job]:
    """Several replies to one prompt, which share that work. Their seeds count up from `seed`."""
    _check_names(options, Options)
    max_tokens = options.get("max_tokens", DEFAULT_MAX_TOKENS)
    if max_tokens is not None and whole_number("max_tokens", max_tokens) < 0:
        raise InvalidValueError(f"max_tokens must be 0 or more, not {max_tokens}")
    sampling = sampling_of(options)
    framed = frame(model.tokenizer, prompt, options, model.context)
    room = model._room_after(len(framed.ids))
    count = room if max_tokens is None else min(room, max_tokens)
    rules = reply_rules(model.tokenizer, model._grammars, framed, options)
    branches: list[int] = []
    if framed.is_chat and model._engine.keeps_snapshots:
        branches = branch_points(model.tokenizer, cast(Sequence[Any], prompt), options, framed.ids)
        branches += [picture.end for picture in framed.pictures[-1:]]  # Before another question.
    jobs = []
    for choice in range(choices):
        check_wanted()
        own = replace(sampling, seed=None if sampling.seed is None else sampling.seed + choice)
        reader = Reader(model.tokenizer, rules)
        sources = model._guess_sources(options.get("speculate"))
        generation = (
            Generation(framed.ids, count, own, reader, sources, branches) if count else None
        )
        request = generation and model._with_pictures(generation, framed)
        jobs.append(Job(model._engine, request, framed.ids, sampling.logprobs is not None))
    return jobs


def sampling_of(options: Mapping[str, Any]) -> Sampling:
    names = (field.name for field in fields(Sampling))
    given = {name: options[name] for name in names if options.get(name) is not None}
    if isinstance(bias := given.get("logit_bias"), Mapping):  # JSON's keys are text.
        given["logit_bias"] = {
            int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key) else key: value
            for key, value in bias.items()
        }
    return Sampling(**given)


def _check_names(options: Mapping[str, Any], kind: type) -> None:
    if unknown := sorted(options.keys() - kind.__annotations__.keys()):
        valid = ", ".join(kind.__annotations__)
        raise InvalidTypeError(f"unknown option {unknown[0]!r}; the valid ones are {valid}")


async def _nothing() -> AsyncGenerator[Any, None]:
    """A stream without pieces. It takes a `yield` to make a generator."""
    return
    yield


def _nothing_sync() -> Generator[Any, None, None]:
    yield from ()
