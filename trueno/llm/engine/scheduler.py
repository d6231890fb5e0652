"""Continuous batching: requests join and leave between the steps that they share.

Each round feeds at most one chunk's worth of prompts, then decodes one token for every request
that is past its prompt. A request reserves all its pages when it starts, so none is ever evicted.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trueno.core.errors import OutOfMemoryError, StateError
from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.pages import PagePool, extend_digests
from trueno.llm.engine.requests import Request
from trueno.llm.engine.steps import Engine, Pending, bucket
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import ceil_div

# Up to here a step costs about one pass over the weights, so padding is nearly free.
_CHEAP_TOKENS = 8


@dataclass(frozen=True)
class ModelStats:
    running: int
    waiting: int
    #: Pages of 16 tokens in the KV pool, and those that no request holds.
    pages: int
    free_pages: int
    #: Tokens of prompts that were computed, and that were found in the pool instead.
    prompt_tokens: int = 0
    shared_tokens: int = 0
    decode_steps: int = 0


class _Step(NamedTuple):
    requests: list[Request]
    wait: Pending
    #: Among all of the engine's steps, from 1.
    number: int


class Scheduler:
    """Its thread runs only while there are requests."""

    def __init__(self, engine: Engine, pool: PagePool, max_sequences: int, max_queue: int) -> None:
        self.engine, self._pool, self._worker = engine, pool, executor_of(engine.device).worker
        self._max_sequences, self._max_queue = max_sequences, max_queue
        self._most_tokens = {kind: engine.most_tokens(kind) for kind in ("prompt", "score")}
        self._lock = threading.RLock()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._thread: threading.Thread | None = None
        self._closed = False
        self._ahead: _Step | None = None
        self._counts: Counter[str] = Counter()
        self._mail: list[tuple[Callable[[Any], object], object]] = []

    @property
    def stats(self) -> ModelStats:
        with self._lock:
            sizes = len(self._running), len(self._waiting), self._pool.size, self._pool.free
            return ModelStats(*sizes, **self._counts)

    def submit(self, request: Request, deliver: Callable[[Any], object]) -> None:
        """`deliver` gets each result or an exception, on another thread, and must not block."""
        if _pages_for(request) > self._pool.size:
            raise OutOfMemoryError(
                f"the request needs room for {request.capacity} tokens, but the KV pool holds "
                f"{self._pool.size * PAGE_TOKENS}; lower max_tokens or raise cache_tokens"
            )
        request.deliver = lambda event: self._mail.append((deliver, event))
        with self._lock:
            if self._closed:
                raise StateError("the model is closed")
            self._drop_cancelled()
            self._waiting.append(request)
            self._admit()
            if len(self._waiting) > self._max_queue:
                self._waiting.pop()
                raise StateError(
                    f"the queue is full: {self._max_queue} requests are waiting already; "
                    "try again later or raise max_queue"
                )
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="trueno-llm", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed, thread = True, self._thread
        # A finalizer may close the model in the middle of a round.
        if thread and thread is not threading.current_thread() and not self._worker.is_current:
            thread.join()

    def _serve(self) -> None:
        """Rounds run on the device's worker, so that no token waits for a thread to wake."""
        has_work = True
        while has_work:
            try:
                has_work = self._worker.call(self._rounds)
            except StateError:  # The device is closed, so here each request fails with that.
                has_work = self._rounds()

    def _rounds(self) -> bool:
        """Run until others want the worker. False once there are no more requests."""
        while True:
            self._feed_prompts()
            self._decode()
            self._hand_over()
            with self._lock:
                if not (self._running or self._waiting or self._ahead):
                    self._thread = None
                    return False
            if self._worker.is_wanted:
                return True

    def _hand_over(self) -> None:
        """Free the pages of what has ended, and only then tell the callers."""
        with self._lock:
            if self._closed:
                for request in (*self._running, *self._waiting):
                    request.fail(StateError("the model was closed during this request"))
            for request in [request for request in self._running if request.is_over]:
                self._running.remove(request)
                self._pool.release(request.pages)
            self._drop_cancelled()
            self._admit()
        mail, self._mail = self._mail, []
        for deliver, event in mail:
            deliver(event)

    def _drop_cancelled(self) -> None:
        if any(request.is_over for request in self._waiting):
            self._waiting = deque(request for request in self._waiting if not request.is_over)

    def _admit(self) -> None:
        """In order of arrival, so that a large request is not starved by small ones."""
        while self._waiting and len(self._running) < self._max_sequences:
            request = self._waiting[0]
            pages = self._pool.reserve(_pages_for(request), request.shareable())
            if pages is None:
                return
            request.pages = pages
            self._running.append(self._waiting.popleft())

    def _live(self, decoding: bool) -> list[Request]:
        with self._lock:
            return [r for r in self._running if r.is_decoding == decoding and not r.is_over]

    def _feed_prompts(self) -> None:
        budget = self._most_tokens["prompt"]
        for request in self._live(decoding=False):
            if budget <= 0:
                return
            if request.is_over:  # It ended while another was fed, and its pages may be gone.
                continue
            try:
                budget -= self._feed(request)
            except Exception as error:
                request.fail(error)
            with self._lock:  # To the back, so that a long prompt takes turns with short ones.
                self._running.remove(request)
                self._running.append(request)
            self._hand_over()

    def _feed(self, request: Request) -> int:
        self._adopt_prefix(request)
        first = request.stored
        count = min(request.prompt_length - first, self._most_tokens[request.kind])
        if request.chunk:
            count = min(count, request.chunk)
        elif count > _CHEAP_TOKENS and 4 * count <= 3 * bucket(count):
            count = bucket(count) // 2
        tokens = request.tokens[first : first + count]
        wait = self.engine.extend(request.kind, tokens, first, request.pages, [request.output])
        self._counts["prompt_tokens"] += count
        self._advance(request, count, wait()[request.output][:count])
        return count

    def _adopt_prefix(self, request: Request) -> None:
        """Skip the pages that are in the pool, also those that others have just computed."""
        with self._lock:
            first = request.stored // PAGE_TOKENS
            if known := self._pool.find(request.shareable()[first:]):
                for page in known:
                    self._pool.retain(page)
                self._pool.release(request.pages[first : first + len(known)])
                request.pages[first : first + len(known)] = known
                stored = (first + len(known)) * PAGE_TOKENS
                self._counts["shared_tokens"] += stored - request.stored
                request.stored = stored

    def _decode(self) -> None:
        decoding = self._live(decoding=True)
        step, self._ahead = self._ahead, None
        try:
            if step is None and decoding:
                step = self._start(decoding, [request.tokens[-1] for request in decoding])
            if step is None:
                return
            try:
                if step.requests == decoding and self._can_follow(step):
                    self._ahead = self._start(decoding, None)
            finally:
                outputs = step.wait()
        except Exception as error:
            for request in step.requests if step else decoding:
                request.fail(error)
            return
        for row, request in enumerate(step.requests):
            if not request.is_over:
                self._advance(request, 1, outputs[request.output][row : row + 1])

    def _can_follow(self, step: _Step) -> bool:
        """Whether the next step's tokens are all on the device, and the same rows want them."""
        greedy = all(r.output == "next" and r.stored + 1 < r.capacity for r in step.requests)
        # A prompt that was fed since may have run in the same program, and replaced them.
        is_last = step.number == self.engine.steps_started
        return greedy and is_last and not self._live(decoding=False)

    def _start(self, requests: list[Request], tokens: list[int] | None) -> _Step:
        positions = [request.stored + (tokens is None) for request in requests]
        tables = [request.pages for request in requests]
        outputs = sorted({request.output for request in requests})
        self._counts["decode_steps"] += 1
        wait = self.engine.decode(tokens, positions, tables, outputs)
        return _Step(requests, wait, self.engine.steps_started)

    def _advance(self, request: Request, count: int, rows: NDArray[Any]) -> None:
        full = range(request.stored // PAGE_TOKENS, (request.stored + count) // PAGE_TOKENS)
        request.stored += count
        if full and request.kind == "prompt":
            extend_digests(request.digests, request.tokens)
            with self._lock:
                for index in full:
                    self._pool.publish(request.pages[index], request.digests[index])
        try:
            request.accept(rows)
        except Exception as error:
            request.fail(error)


def _pages_for(request: Request) -> int:
    return ceil_div(request.capacity, PAGE_TOKENS)
