"""Runs the scheduler's steps on a device, for requests from any thread.

A round has three parts. It *prepares* the next step, *submits* it, and only then *collects* the
results of the step before, so that a GPU never waits for the host.
"""

import reprlib
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from trueno.core.errors import InvalidValueError, OutOfRangeError, StateError, TruenoError
from trueno.llm.engine import streams
from trueno.llm.engine.requests import (
    DraftRequest,
    Event,
    Generation,
    GuessSource,
    Mask,
    Outcome,
    Pick,
    Request,
)
from trueno.llm.engine.scheduler import ModelStats, ScheduledStep, Scheduler
from trueno.llm.engine.speculation import Lookup, Prediction
from trueno.llm.engine.steps import PoolsAreFullError, PreparedStep, StepRunner
from trueno.runtime.executor import executor_of

#: After waiting for the device, the engine keeps it for this share of that wait. Another's long
#: jobs then cannot starve it, and two engines still take turns at almost every step.
_TURN_SHARE = 1 / 2


class _InFlight(NamedTuple):
    prepared: PreparedStep
    wait: Callable[[], Outcome]


class Engine:
    """Its thread runs only while there are requests."""

    def __init__(self, runner: StepRunner, scheduler: Scheduler) -> None:
        self.device, self.runner, self._scheduler = runner.device, runner, scheduler
        self._worker = executor_of(self.device).worker
        #: Guards the scheduler. Nothing slow happens under it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._in_flight: _InFlight | None = None
        #: Events wait here, so that a request's pages are free when its caller hears of its end.
        self._outbox: deque[tuple[Callable[[Event], object], Event]] = deque()

    @property
    def stats(self) -> ModelStats:
        self._worker.check_process()
        with self._lock:
            tower = self.runner.tower
            return replace(self._scheduler.stats, pictures=tower.runs if tower else 0)

    @property
    def most_requests(self) -> int:
        """Those that may run and wait at once."""
        return self._scheduler.most_running + self._scheduler.limits.queue

    @property
    def keeps_snapshots(self) -> bool:
        """Whether a request's `branch_points` are of any use."""
        return self.runner.budget.snapshot_bytes > 0

    def stream(self, request: Request) -> AsyncGenerator[Any, None]:
        return streams.stream(self.submit, request)

    def stream_sync(self, request: Request) -> Generator[Any, None, None]:
        return streams.stream_sync(self.submit, request)

    def submit(self, request: Request, deliver: Callable[[Event], object]) -> None:
        """`deliver` gets each event on another thread, and must not block."""
        self._worker.check_process()
        vocab_size = self.runner.network.vocab_size
        biased = max(request.sampler.sampling.logit_bias, default=0) if request.sampler else 0
        if biased >= vocab_size:
            raise OutOfRangeError(f"logit_bias has id {biased}, but ids end at {vocab_size - 1}")
        request.page_digests()  # Here, and not under the lock.
        with self._lock:
            self._enqueue(request, deliver)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="trueno-llm", daemon=True)
                self._thread.start()

    def guess_sources(self, speculate: object) -> list[GuessSource]:
        """New ones for a request. `speculate` is the option, with an `Engine` for a model."""
        if speculate is None:
            return []
        if isinstance(speculate, Engine):
            self._check_draft(speculate)
            return [Prediction(speculate)]
        head = [Prediction(self.runner.head)] if self.runner.head else []
        match speculate:
            case "auto":
                return [Lookup(), *head]
            case "lookup":
                return [Lookup()]
            case "mtp" if head:
                return [*head]
            case "mtp":
                raise InvalidValueError(
                    "speculate='mtp' needs a draft head, and this model's files have none; "
                    "name one with load(draft=...), or use speculate='auto'"
                )
        raise InvalidValueError(
            "speculate must be 'auto', 'mtp', 'lookup' or a smaller model, "
            f"not {reprlib.repr(speculate)}"
        )

    def draft(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        """Guess for another model. That calls it on their device's worker, between its steps."""
        drafts, queued = [_draft_generation(*each) for each in wanted], []
        for draft in drafts:
            with self._lock, suppress(TruenoError):  # Guesses are optional.
                if draft.capacity < self.runner.budget.context:
                    self._enqueue(draft, lambda event: None)
                    queued.append(draft)
        # These rounds ask nobody for guesses, so they cannot lead back to the caller's.
        while not all(draft.is_over for draft in queued):
            self._round()
        return [draft.tokens[draft.prompt_length :] for draft in drafts]

    def close(self) -> None:
        """Fail the requests that are under way, and free the model's memory on its devices."""
        if self._worker.is_inherited:
            return
        with self._lock:
            self._closed, thread = True, self._thread
        # A finalizer may close the model in the middle of a round.
        if thread is not threading.current_thread() and not self._worker.is_current:
            if thread:
                thread.join()
            self.runner.close()

    def _check_draft(self, draft: "Engine") -> None:
        vocab_size = self.runner.network.vocab_size
        if draft is self:
            problem = "is the model itself"
        elif draft.device is not self.device:
            problem = "is on another device; load both with one device="
        elif draft.runner.network.vocab_size > vocab_size:
            problem = f"has over {vocab_size} tokens"
        else:
            return
        raise InvalidValueError(f"speculate: the draft {problem}")

    def _enqueue(self, request: Request, deliver: Callable[[Event], object]) -> None:
        if self._closed:
            raise StateError("the model is closed")
        request.deliver = lambda event: self._outbox.append((deliver, event))
        self._scheduler.add(request)

    def _serve(self) -> None:
        """Rounds run on the device's worker, so that no token waits for a thread to wake."""
        try:
            with suppress(StateError):
                while self._worker.call(self._take_turn, time.monotonic()):
                    pass
                return
            self._fail_all(StateError("the device is closed"))
        except Exception as error:  # No caller may wait for ever, whatever went wrong.
            self._fail_all(error)

    def _take_turn(self, asked_at: float) -> bool:
        """Run rounds until others want the worker. False once there are no more requests."""
        now = time.monotonic()
        turn_ends = now + (now - asked_at) * _TURN_SHARE
        while True:
            self._advance_tower()
            self._gather_guesses()
            self._round()
            with self._lock:
                if self._scheduler.is_idle:
                    self._thread = None
                    return False
            if self._worker.is_wanted and time.monotonic() >= turn_ends:
                return True

    def _advance_tower(self) -> None:
        if self.runner.tower:
            with self._lock:
                wanted = self._scheduler.wanted_pictures()
            self.runner.tower.advance(wanted)

    def _gather_guesses(self) -> None:
        with self._lock:
            wanted = self._scheduler.wanted_drafts()
        for drafter, drafts in wanted.items():
            for (request, _), guesses in zip(drafts, drafter.draft(drafts), strict=True):
                try:
                    allowed = request.allowed_guesses(guesses)
                except Exception as error:
                    request.fail(error)
                else:
                    with self._lock:
                        self._scheduler.propose(request, allowed)

    def _round(self) -> None:
        if self._closed:
            self._fail_all(StateError("the model was closed during this request"))
        with self._lock:
            step = self._scheduler.plan()
        prepared = self.runner.prepare(step) if step else None
        submitted: _InFlight | Exception | None
        if prepared and not prepared.is_slow:
            submitted = self._submit(prepared)
            failure = self._collect()
        else:
            # A token that is ready should not wait for a slow submit.
            failure = self._collect()
            submitted = self._submit(prepared) if prepared and not failure else failure
        if isinstance(submitted, _InFlight) and failure:  # It was built on what has failed.
            with suppress(Exception):
                submitted.wait()
            submitted = failure
        if isinstance(submitted, _InFlight):
            self._in_flight = submitted
        elif step and submitted:
            self._abandon(step, submitted)
        self._send_events()

    def _submit(self, prepared: PreparedStep) -> _InFlight | Exception:
        try:
            return _InFlight(prepared, self.runner.submit(prepared))
        except Exception as error:
            return error

    def _collect(self) -> Exception | None:
        """Hand the results of the step in flight to its requests. The result is why it failed."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return None
        step = in_flight.prepared.step
        try:
            outcome = in_flight.wait()
            for chunk in step.chunks:
                try:
                    if not chunk.request.is_over:
                        chunk.request.accept(chunk, outcome)
                except Exception as error:
                    chunk.request.fail(error)
            self.runner.cut_back(in_flight.prepared)
        except Exception as error:
            self._abandon(step, error)
            return error
        with self._lock:
            self._scheduler.complete(step)
        self._send_events()
        return None

    def _abandon(self, step: ScheduledStep, error: Exception) -> None:
        """If only the pools could not grow, its requests start over in the memory that there is."""
        is_full = isinstance(error, PoolsAreFullError)
        with self._lock:
            for chunk in () if is_full else step.chunks:
                chunk.request.fail(error)
            self._scheduler.abandon(step, self.runner.state.allocated)
            if is_full:
                self._scheduler.stop_growing()

    def _fail_all(self, error: Exception) -> None:
        """And take no more requests."""
        with self._lock:
            self._closed = True
            for request in self._scheduler.requests:
                request.fail(error)
            with suppress(Exception):  # The fault may be the scheduler's own.
                self._scheduler.retire()
        self._send_events()

    def _send_events(self) -> None:
        while self._outbox:
            deliver, event = self._outbox.popleft()
            deliver(event)


class _DraftConsumer(NamedTuple):
    """Lets a draft run to its length. It is also the event for each token."""

    finish_reason: str | None = None
    constrained: bool = False

    def masks(self, guesses: Sequence[int]) -> list[Mask | None]:
        return [None]

    def push(self, pick: Pick, is_last: bool) -> "_DraftConsumer":
        return _DraftConsumer("length" if is_last else None)


def _draft_generation(request: Request, length: int) -> Generation:
    """With the request's own noise, a draft that agrees on the odds draws the same token."""
    assert request.sampler
    plain = replace(request.sampler.sampling, repetition_penalty=1, logit_bias={}, logprobs=None)
    draft = Generation(request.tokens, length, plain, _DraftConsumer())
    draft.sampler.key = request.sampler.key
    draft.take_digests_from(request)
    return draft
