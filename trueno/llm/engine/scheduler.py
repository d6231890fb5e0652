"""Continuous batching as plain logic: which tokens the next step holds, and in which pages.

A step has a row for each request that is decoding, and prompts take turns to fill the rest. Pages
are taken as they are needed. When there are none, the youngest request gives up its own, and is
computed again later.

A step may be planned while the one before it is unread. The device runs them in order, so a page
can change hands as soon as its last use has been planned.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from trueno.core.errors import OutOfMemoryError, QueueFullError
from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.pages import PagePool, PageTable, longest_prefix
from trueno.llm.engine.requests import Request, Run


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
    #: Passes through the model: those with a decoding row, all, and those planned behind another.
    decode_steps: int = 0
    steps: int = 0
    steps_ahead: int = 0
    generated_tokens: int = 0
    #: Times that a request gave up its pages to an older one.
    preemptions: int = 0
    #: Tokens that speculation put to the model, and those that were right.
    guessed_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Bounds:
    #: Requests that run at once, and that wait.
    sequences: int
    queue: int
    #: The most rows in a step, in one whose logits are read, and that end in a draw. None of them
    #: is less than `sequences`.
    rows: int
    logit_rows: int
    picks: int
    #: Up to here a step costs about one pass over the weights, so padding is nearly free.
    cheap_rows: int
    #: A recurrent state stands for all tokens so far: it can be neither shared nor wound back.
    is_recurrent: bool = False


@dataclass
class Step:
    runs: list[Run] = field(default_factory=list)
    rows: int = 0
    #: A run without a draw still takes one of these.
    pick_rows: int = 0


def bucket(count: int) -> int:
    """The power of two that a count is padded to."""
    return 1 << (count - 1).bit_length()


class Scheduler:
    """Each step from `plan` goes to `complete` or `abandon`, with at most one planned first."""

    def __init__(self, pools: Sequence[PagePool], bounds: Bounds) -> None:
        self.pools, self.bounds = pools, bounds
        self.waiting: deque[Request] = deque()
        #: The oldest first.
        self.running: list[Request] = []
        self._slots = list(range(bounds.sequences))
        self._turns = itertools.count()
        self._unread = 0
        self._counts: Counter[str] = Counter()

    @property
    def stats(self) -> ModelStats:
        size, free = sum(p.size for p in self.pools), sum(p.free for p in self.pools)
        return ModelStats(len(self.running), len(self.waiting), size, free, **self._counts)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting or self._unread)

    def add(self, request: Request) -> None:
        for pool in self.pools:
            if pool.most_held(request.capacity, self.bounds.rows) > pool.size:
                raise OutOfMemoryError(
                    f"the request needs room for {request.capacity} tokens, but the KV pool holds "
                    f"{pool.size * PAGE_TOKENS}; lower max_tokens or raise cache_tokens"
                )
        if self.bounds.is_recurrent:
            request.guesser = None
        request.tables = [PageTable(pool, request.capacity) for pool in self.pools]
        self._drop_waiting()
        self.waiting.append(request)
        self._admit()
        if len(self.waiting) > self.bounds.queue and self.waiting[-1] is request:
            self.waiting.pop()
            raise QueueFullError(
                f"the queue is full: {self.bounds.queue} requests are waiting already; "
                "try again later or raise max_queue"
            )

    def plan(self) -> Step | None:
        """None if there is nothing to do, or not before the unread step is complete."""
        self.retire()
        if any(request.must_be_read for request in self.running):
            return None
        ready = [request for request in self.running if _offered(request)]
        decoding = [request for request in ready if request.is_decoding]
        prompts = sorted((r for r in ready if not r.is_decoding), key=lambda r: r.turn)
        step, rows = Step(), self._rows_for(ready, len(decoding))
        for place, request in enumerate(decoding + prompts, 1):
            # Each that is still to come keeps its claim to a draw, and to a row if it is decoding.
            room = rows - step.rows - max(len(decoding) - place, 0)
            if room > 0 and request in self.running:
                picks = self.bounds.picks - step.pick_rows - (len(ready) - place)
                self._feed(request, step, room, picks)
        if not step.runs:
            return None
        self._counts["steps"] += 1
        self._counts["steps_ahead"] += self._unread
        self._counts["decode_steps"] += step.runs[0].request in decoding
        self._unread += 1
        return step

    def complete(self, step: Step) -> None:
        """Call it once the step's requests have accepted their results."""
        self._unread -= 1
        for run in step.runs:
            request = run.request
            drawn = len(request.tokens) - max(run.end - run.picks + 1, request.prompt_length)
            if run.picks and drawn > 0:
                self._counts["generated_tokens"] += drawn
                self._counts["accepted_tokens"] += drawn - 1
            if run.guesses:  # The positions of wrong guesses are written again.
                request.stored = min(request.stored, len(request.tokens) - 1)
            if request.unread is run:
                request.unread = None
            self._publish(request)
        self.retire()

    def abandon(self, step: Step, error: BaseException) -> None:
        """Fail a step's requests. Its pages may hold anything, and others may share them."""
        self._unread -= 1
        for run in step.runs:
            run.request.fail(error)
        while self.running:
            self._preempt(self.running[-1])
        for pool in self.pools:
            pool.forget()
        self._drop_waiting()

    def retire(self) -> None:
        """Free the pages of what has ended, and start what then fits."""
        for request in [request for request in self.running if request.is_over]:
            self._stop(request)
        self._drop_waiting()
        self._admit()

    def _drop_waiting(self) -> None:
        if any(request.is_over for request in self.waiting):
            self.waiting = deque(request for request in self.waiting if not request.is_over)

    def _admit(self) -> None:
        """In order of arrival, so that a large request is not starved by small ones."""
        while self.waiting and self._slots and self._fits(self.waiting[0]):
            request = self.waiting.popleft()
            request.slot, request.turn = heapq.heappop(self._slots), next(self._turns)
            self.running.append(request)

    def _fits(self, request: Request) -> bool:
        """Whether there are pages for all the tokens, and one to spare for each that runs."""
        prefix = self._reusable(request)
        for number, pool in enumerate(self.pools):
            seen = prefix[pool.first_seen_from(len(prefix) * PAGE_TOKENS) :]
            needed = pool.most_held(request.known, self.bounds.rows) - sum(map(pool.is_used, seen))
            for other in self.running:
                held = other.tables[number].end - other.tables[number].first
                needed += max(pool.most_held(other.known, self.bounds.rows) - held, 0) + 1
            if needed > pool.free:
                return False
        return True

    def _reusable(self, request: Request) -> list[bytes]:
        """The pages at its start that the pools have, short of any whose results it needs."""
        if self.bounds.is_recurrent:
            return []
        digests = request.name_pages()[: request.wanted // PAGE_TOKENS]
        return digests[: longest_prefix(self.pools, digests)]

    def _rows_for(self, ready: Sequence[Request], decoding: int) -> int:
        """The size of the step. What would be mostly padding is left for the next."""
        reads_logits = any(request.sampler is None for request in ready)
        most = self.bounds.logit_rows if reads_logits else self.bounds.rows
        rows = min(sum(map(_offered, ready)), most)
        padded = bucket(rows)
        is_wasteful = padded > self.bounds.cheap_rows and 4 * rows <= 3 * padded
        return padded // 2 if is_wasteful and padded // 2 > decoding else rows

    def _feed(self, request: Request, step: Step, rows: int, picks: int) -> None:
        is_prompt = not request.is_decoding
        if is_prompt:
            self._adopt_prefix(request)
        position = request.stored
        end = position + min(_offered(request), rows)
        if request.sampler:
            end = min(end, max(position, request.wanted) + picks)
        if not self._take_pages(request, step, end):
            return
        unknown = max(end - len(request.tokens), 0)
        tokens = request.tokens[position:end] + (request.guesses or [0])[:unknown]
        picks = max(end - max(position, request.wanted), 0) if request.sampler else 0
        run = Run(request, position, step.rows, tokens, picks, step.pick_rows)
        if request.guesses:
            run.guesses, request.guesses = unknown, []
            self._counts["guessed_tokens"] += unknown
        elif unknown and request.unread:
            run.follows = request.unread.pick_row
        step.runs.append(run)
        step.rows += len(tokens)
        step.pick_rows += max(picks, 1)
        request.stored, request.unread = end, run
        if is_prompt:
            request.turn = next(self._turns)
            self._counts["prompt_tokens"] += len(tokens)
        # A step with a longer run stores all its rows before any attends, so others may share
        # these pages at once. A step of single rows makes no such promise.
        if len(tokens) > 1:
            self._publish(request)

    def _adopt_prefix(self, request: Request) -> None:
        """Skip the pages that are in the pools, also those that others are about to compute."""
        prefix = self._reusable(request)
        if (gained := len(prefix) * PAGE_TOKENS - request.stored) > 0:
            for table in request.tables:
                table.adopt(prefix)
            request.stored, request.published = request.stored + gained, len(prefix)
            request.shared_tokens = min(request.shared_tokens + gained, request.prompt_length - 1)
            self._counts["shared_tokens"] += gained

    def _take_pages(self, request: Request, step: Step, end: int) -> bool:
        """False if it has to sit this step out, because nobody younger can make room."""
        for table in request.tables:
            table.slide(request.stored)
        while not all(table.can_hold(end) for table in request.tables):
            younger = self.running[self.running.index(request) + 1 :]
            idle = [r for r in younger if not any(run.request is r for run in step.runs)]
            if not idle:
                return False
            self._counts["preemptions"] += idle[-1].stored > 0
            self._preempt(idle[-1])
        for table in request.tables:
            table.hold(end)
        return True

    def _publish(self, request: Request) -> None:
        full = min(request.stored, len(request.tokens)) // PAGE_TOKENS
        if full > request.published and not self.bounds.is_recurrent:
            for table in request.tables:
                table.publish(request.name_pages(), request.published, full)
            request.published = full

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.appendleft(request)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        heapq.heappush(self._slots, request.slot)
        for table in request.tables:
            table.clear()
        request.stored = request.published = 0
        request.guesses = []


def _offered(request: Request) -> int:
    """The tokens that it could feed now: those known, and then its guesses or its unread token."""
    if request.is_decoding:
        return min(1 + len(request.guesses), request.capacity - request.stored)
    return min(request.known - request.stored, request.chunk or request.capacity)
