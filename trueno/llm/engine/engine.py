"""Runs the scheduler's steps on a device, for requests from any thread."""

import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from trueno.core.errors import InvalidValueError, OutOfRangeError, StateError, TruenoError
from trueno.llm.engine import streams
from trueno.llm.engine.requests import Event, Generation, Outcome, Pick, Request
from trueno.llm.engine.scheduler import ModelStats, Scheduler, Step
from trueno.llm.engine.speculation import Ask, Guesser
from trueno.llm.engine.steps import Steps
from trueno.runtime.executor import executor_of


class _Started(NamedTuple):
    step: Step
    wait: Callable[[], Outcome]


class Engine:
    """Its thread runs only while there are requests."""

    def __init__(self, steps: Steps, scheduler: Scheduler) -> None:
        self.device, self.steps, self._scheduler = steps.device, steps, scheduler
        self._worker = executor_of(self.device).worker
        #: Guards the scheduler. Nothing slow happens under it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._started: _Started | None = None
        self._mail: list[tuple[Callable[[Event], object], Event]] = []

    @property
    def stats(self) -> ModelStats:
        with self._lock:
            return self._scheduler.stats

    def stream(self, request: Request) -> AsyncGenerator[Any, None]:
        return streams.stream(self.submit, request)

    def stream_sync(self, request: Request) -> Generator[Any, None, None]:
        return streams.stream_sync(self.submit, request)

    def submit(self, request: Request, deliver: Callable[[Event], object]) -> None:
        """`deliver` gets each event on another thread, and must not block."""
        self._check(request)
        request.name_pages()
        with self._lock:
            self._enqueue(request, deliver)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="trueno-llm", daemon=True)
                self._thread.start()

    def guess(self, asks: Sequence[Ask]) -> list[list[int]]:
        """Be another model's draft. That calls it on their device's worker, between its steps."""
        drafts, queued = [_draft(ask) for ask in asks], []
        for draft in drafts:
            with self._lock, suppress(TruenoError):  # Guesses are optional.
                if draft.capacity < self.steps.room.context:
                    self._enqueue(draft, lambda event: None)
                    queued.append(draft)
        while not all(draft.is_over for draft in queued):
            self._round()
        return [draft.tokens[draft.prompt_length :] for draft in drafts]

    def close(self) -> None:
        """Fail the requests that are under way, and free the model's memory on the device."""
        with self._lock:
            self._closed, thread = True, self._thread
        # A finalizer may close the model in the middle of a round.
        if thread is not threading.current_thread() and not self._worker.is_current:
            if thread:
                thread.join()
            self.steps.close()

    def _check(self, request: Request) -> None:
        vocab_size, draft = self.steps.network.vocab_size, request.guesser
        biased = max(request.sampler.sampling.logit_bias, default=0) if request.sampler else 0
        if biased >= vocab_size:
            raise OutOfRangeError(f"logit_bias has id {biased}, but ids end at {vocab_size - 1}")
        if not isinstance(draft, Engine):
            return
        for is_unfit, problem in (
            (draft is self, "is the model itself"),
            (draft._closed, "is closed"),
            (draft.device is not self.device, "is on another device; load both with one device="),
            (draft.steps.network.vocab_size > vocab_size, f"has over {vocab_size} tokens"),
            (draft.steps.room.is_recurrent, "has recurrent layers, which cannot go back"),
        ):
            if is_unfit:
                raise InvalidValueError(f"speculate: the draft {problem}")

    def _enqueue(self, request: Request, deliver: Callable[[Event], object]) -> None:
        if self._closed:
            raise StateError("the model is closed")
        request.deliver = lambda event: self._mail.append((deliver, event))
        self._scheduler.add(request)

    def _serve(self) -> None:
        """Rounds run on the device's worker, so that no token waits for a thread to wake."""
        try:
            with suppress(StateError):
                while self._worker.call(self._rounds):
                    pass
                return
            while self._rounds():  # The device is closed, so here each request fails with that.
                pass
        except Exception as error:  # No caller may wait for ever, whatever went wrong.
            self._closed = True
            self._fail_all(error)
            self._send_mail()

    def _rounds(self) -> bool:
        """Run until others want the worker. False once there are no more requests."""
        while True:
            self._round()
            with self._lock:
                if self._scheduler.is_idle:
                    self._thread = None
                    return False
            if self._worker.is_wanted:
                return True

    def _round(self) -> None:
        """Start the next step, and only then read the last, so that a GPU never waits."""
        self._gather_guesses()
        if self._closed:
            self._fail_all(StateError("the model was closed during this request"))
        with self._lock:
            step = self._scheduler.plan()
        following = None
        if step:
            try:
                following = _Started(step, self.steps.start(step, self._catch_up))
            except Exception as error:
                self._abandon(step, error)
        failure = self._finish()
        if failure and following:  # It was built on what has failed.
            with suppress(Exception):
                following.wait()
            self._abandon(following.step, failure)
        else:
            self._started = following
        self._send_mail()

    def _catch_up(self) -> None:
        """A token that is ready should not wait for the next step."""
        if failure := self._finish():
            raise failure
        self._send_mail()

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            for request in (*self._scheduler.running, *self._scheduler.waiting):
                request.fail(error)

    def _send_mail(self) -> None:
        """After `_finish`, so that a request's pages are free when its caller hears of its end."""
        mail, self._mail = self._mail, []
        for deliver, event in mail:
            deliver(event)

    def _finish(self) -> Exception | None:
        """Read the step that is under way, if there is one. The result is why it failed."""
        started, self._started = self._started, None
        if not started:
            return None
        try:
            outcome = started.wait()
        except Exception as error:
            self._abandon(started.step, error)
            return error
        for run in started.step.runs:
            try:
                if not run.request.is_over:
                    run.request.accept(run, outcome)
            except Exception as error:
                run.request.fail(error)
        with self._lock:
            self._scheduler.complete(started.step)
        return None

    def _abandon(self, step: Step, error: Exception) -> None:
        with self._lock:
            self._scheduler.abandon(step, error)

    def _gather_guesses(self) -> None:
        with self._lock:
            running = self._scheduler.running.copy()
        guessing = [(request, request.guesser) for request in running if request.guesser]
        share = (self._scheduler.bounds.picks - len(running)) // max(len(guessing), 1)
        asking: defaultdict[Guesser, dict[Request, Ask]] = defaultdict(dict)
        for request, guesser in guessing:
            if ask := request.ask(share):
                asking[guesser][request] = ask
        for guesser, asks in asking.items():
            for request, guesses in zip(asks, guesser.guess([*asks.values()]), strict=True):
                request.guesses = guesses


class _Count(NamedTuple):
    """The reader of a draft, which runs to its length."""

    finish_reason: str | None = None
    constrained: bool = False

    def mask(self) -> None:
        return None

    def push(self, pick: Pick, is_last: bool) -> "_Count":
        return _Count("length" if is_last else None)


def _draft(ask: Ask) -> Generation:
    """With the model's own noise, a draft that agrees on the odds draws the same token."""
    plain = replace(ask.sampler.sampling, repetition_penalty=1, logit_bias={}, logprobs=None)
    draft = Generation(ask.tokens, ask.wanted, plain, _Count())
    draft.sampler.key, draft.digests = ask.sampler.key, ask.digests.copy()
    return draft
