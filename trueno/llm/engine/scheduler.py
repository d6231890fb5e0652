"""Continuous batching as plain logic: which tokens the next step holds, and in which pages.

A step has a row for each request that is decoding, and prompts take turns to fill the rest. Pages
are taken as they are needed. When there are none, the youngest request gives up its own, and goes
on later from what the pools still have.

A step may be planned while the one before it is unread. The device runs them in order, so a page
can change hands as soon as its last use has been planned.
"""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from trueno.core.errors import OutOfMemoryError, QueueFullError
from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.pages import Transfer
from trueno.llm.engine.requests import Chunk, Drafter, DraftRequest, Request, WantedPicture
from trueno.llm.engine.sequences import Pools, TokenSequence
from trueno.llm.engine.speculation import MOST_GUESSES, best_guessing

#: What a step with guesses costs beyond its rows, as a share of a step. The next cannot be queued
#: behind it, and a recurrent state may have to be cut back.
_CHECKING_COST = 0.1


@dataclass(frozen=True)
class ModelStats:
    running: int
    waiting: int
    #: Pages of 16 tokens that the KV pool may grow to, and those that no request holds.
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
    #: Pictures that the tower computed.
    pictures: int = 0


def bucket(count: int) -> int:
    """The power of two that a count is padded to."""
    return 1 << (count - 1).bit_length()


def bucket_below(count: int) -> int:
    """The largest power of two that is no more than a count, and at least 1."""
    return 1 << (max(count, 1).bit_length() - 1)


@dataclass(frozen=True)
class StepLimits:
    #: Requests that run at once, and that wait.
    sequences: int
    queue: int
    #: The most rows in a step. Neither this nor the next two are less than `sequences`.
    rows: int
    #: The most rows in a step whose logits are read.
    logit_rows: int
    #: The most draws in a step, which is also the most rows in a step with guesses.
    draws: int
    #: Up to here a step costs little more than one pass over the weights.
    cheap_rows: int
    #: The share of a token's work that is in experts, of which each row reads its own.
    expert_share: float = 0.0

    @property
    def most_unbreakable(self) -> int:
        """The tokens of a picture that must be in one step. Some rows are left for decoding."""
        return self.rows - self.rows // 8

    def step_time(self, rows: int) -> float:
        """A rough estimate, in steps of one row."""
        further_rows = bucket(rows) - 1
        dense = 1 + further_rows / (0.75 * self.cheap_rows)
        experts = 1 + further_rows * 0.8
        return dense + self.expert_share * (experts - dense)


@dataclass(eq=False)
class ScheduledStep:
    chunks: list[Chunk] = field(default_factory=list)
    rows: int = 0
    #: A chunk without a draw still takes one of these.
    draw_rows: int = 0
    #: For each of `Pools.all`: the pages that need memory, and the copies to make first.
    allocated: Sequence[int] = ()
    transfers: Sequence[Sequence[Transfer]] = ()

    @property
    def has_guesses(self) -> bool:
        return any(chunk.guesses for chunk in self.chunks)

    @property
    def reads_logits(self) -> bool:
        return any(chunk.request.sampler is None for chunk in self.chunks)

    def append(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.rows += len(chunk.tokens)
        self.draw_rows += max(chunk.draws, 1)


class Scheduler:
    """Each step from `plan` goes to `complete` or `abandon`, with at most one planned first."""

    def __init__(self, pools: Pools, limits: StepLimits) -> None:
        self.pools, self.limits = pools, limits
        self.waiting: deque[TokenSequence] = deque()
        #: The oldest first.
        self.running: dict[Request, TokenSequence] = {}
        self._turns = itertools.count()
        self._unread: list[ScheduledStep] = []
        self._counts: Counter[str] = Counter()

    @property
    def stats(self) -> ModelStats:
        size = sum(pool.size for pool in self.pools.kv)
        free = sum(pool.free for pool in self.pools.kv)
        return ModelStats(len(self.running), len(self.waiting), size, free, **self._counts)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting or self._unread)

    @property
    def most_running(self) -> int:
        if self.pools.slots is None:
            return self.limits.sequences
        # One slot is left over, for a sequence whose state must not be overwritten.
        return min(self.limits.sequences, self.pools.slots.size - 1)

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *(sequence.request for sequence in self.waiting)]

    def add(self, request: Request) -> None:
        if refusal := self._refusal(request.capacity):
            raise refusal
        self._check_pictures(request)
        self._drop_ended()
        self.waiting.append(TokenSequence(request, self.pools))
        self._admit()
        if len(self.waiting) > self.limits.queue and self.waiting[-1].request is request:
            self.waiting.pop()
            raise QueueFullError(
                f"the queue is full: {self.limits.queue} requests are waiting already; "
                "try again later or raise max_queue"
            )

    def wanted_drafts(self) -> dict[Drafter, list[DraftRequest]]:
        """Whom to ask for guesses before the next `plan`. The answers go to `propose`."""
        sequences = [s for s in self.running.values() if s.request.guess_sources and s.is_decoding]
        if not sequences or self._is_checking_guesses:
            return {}
        step_costs = self._costs_of_guesses(len(sequences))
        wanted: dict[Drafter, list[DraftRequest]] = {}
        for sequence in sequences:
            request, costs = sequence.request, step_costs[: sequence.room_for_guesses]
            guessing = best_guessing(request.guess_sources, request.tokens, costs)
            sequence.guess_source = guessing.source if guessing else None
            if guessing and not (sequence.unread or request.is_over):
                draft = DraftRequest(request, guessing.length)
                wanted.setdefault(guessing.source.drafter, []).append(draft)
        return {} if self._must_read else wanted

    def wanted_pictures(self) -> list[WantedPicture]:
        """Those that running sequences wait for, the oldest first."""
        return [
            WantedPicture(request, picture)
            for request, sequence in self.running.items()
            if (picture := sequence.wanted_picture) and not request.is_over
        ]

    def propose(self, request: Request, guesses: list[int]) -> None:
        self.running[request].guesses = guesses

    def plan(self) -> ScheduledStep | None:
        """None if there is nothing to do, or not before the unread step is complete."""
        if self._is_checking_guesses:
            return None
        for sequence in self.running.values():
            sequence.save()
        self.retire()
        if self._must_read:
            return None
        decoding, prompts = self._ready()
        step = self._fill(decoding, prompts)
        if not step.chunks:
            return None
        step.allocated = [pool.allocated for pool in self.pools.all]
        step.transfers = [pool.pop_transfers() for pool in self.pools.all]
        self._counts["steps"] += 1
        self._counts["steps_ahead"] += len(self._unread)
        self._counts["decode_steps"] += self.running[step.chunks[0].request] in decoding
        self._unread.append(step)
        return step

    def complete(self, step: ScheduledStep) -> None:
        """Call it once the requests have accepted the results, and wrong guesses are undone."""
        self._unread.remove(step)
        for chunk in step.chunks:
            self._count_drawn(chunk)
            if sequence := self.running.get(chunk.request):
                self._complete_chunk(sequence, chunk)
        self._drop_ended()
        self._admit()

    def abandon(self, step: ScheduledStep, allocated: Sequence[int]) -> None:
        """Start all requests over: the step's pages may hold anything, and others share them.

        `allocated` are the pages that each pool really has.
        """
        self._unread.remove(step)
        for sequence in reversed([*self.running.values()]):
            self._preempt(sequence)
        for pool, pages in zip(self.pools.all, allocated, strict=True):
            pool.reset(pages)
        self._drop_ended()

    def retire(self) -> None:
        """Free the pages of what has ended, and start what then fits."""
        for request in [request for request in self.running if request.is_over]:
            self._stop(self.running[request])
        self._drop_ended()
        self._admit()

    def stop_growing(self) -> None:
        """Make do with the memory that the pools have."""
        for pool in self.pools.all:
            pool.size = pool.allocated

    # Who runs.

    def _refusal(self, tokens: int) -> OutOfMemoryError | None:
        for pool in self.pools.kv:
            if pool.most_held(tokens, self.limits.rows) > pool.size:
                return OutOfMemoryError(
                    f"the request needs room for {tokens} tokens, but the KV pool holds "
                    f"{pool.size * PAGE_TOKENS}; lower max_tokens or raise cache_tokens"
                )
        return None

    def _check_pictures(self, request: Request) -> None:
        most = self.limits.rows if request.sampler else self.limits.logit_rows
        for picture in request.pictures.unbreakable:
            if (tokens := picture.end - picture.start) > most:
                raise OutOfMemoryError(
                    f"a picture's {tokens} tokens must be in one step, which on this device holds "
                    f"{most}; lower image_tokens"
                )

    def _drop_ended(self) -> None:
        if any(sequence.request.is_over for sequence in self.waiting):
            self.waiting = deque(s for s in self.waiting if not s.request.is_over)

    def _admit(self) -> None:
        """In order of arrival, so that a large request is not starved by small ones."""
        while self.waiting and len(self.running) < self.most_running:
            sequence = self.waiting[0]
            if refusal := self._refusal(sequence.request.known):  # The pool has stopped growing.
                sequence.request.fail(refusal)
            elif self._fits(sequence):
                sequence.turn = next(self._turns)
                self.running[sequence.request] = sequence
            else:
                return
            self.waiting.popleft()

    def _fits(self, sequence: TokenSequence) -> bool:
        """Whether there are pages for all the tokens, and one to spare for each that runs."""
        digests, rows = sequence.reusable_digests(), self.limits.rows
        prefix = digests[: self.pools.longest_snapshot(digests)]
        for number, pool in enumerate(self.pools.kv):
            shared = sum(map(pool.is_held, pool.still_seen(prefix)))
            needed = pool.most_held(sequence.request.known, rows) - shared
            for other in self.running.values():
                held = other.tables[number].end - other.tables[number].first
                needed += max(pool.most_held(other.request.known, rows) - held, 0) + 1
            if needed > pool.free:
                return False
        return True

    def _preempt(self, sequence: TokenSequence) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)

    def _stop(self, sequence: TokenSequence) -> None:
        del self.running[sequence.request]
        sequence.release()

    # What a step holds.

    @property
    def _is_checking_guesses(self) -> bool:
        return any(step.has_guesses for step in self._unread)

    @property
    def _must_read(self) -> bool:
        return any(sequence.must_be_read for sequence in self.running.values())

    def _costs_of_guesses(self, guessing: int) -> list[float]:
        """How much dearer the next step gets if `guessing` sequences add 1, 2, 3... guesses."""
        rows = sum(1 if s.is_decoding else s.offered for s in self.running.values())
        most = min((self.limits.draws - rows) // guessing, MOST_GUESSES)
        times = [self.limits.step_time(rows + guessing * length) for length in range(1, most + 1)]
        return [time / self.limits.step_time(rows) + _CHECKING_COST for time in times]

    def _ready(self) -> tuple[list[TokenSequence], list[TokenSequence]]:
        """The sequences that are decoding, and those with a prompt, in the order of their turns."""
        ready = [sequence for sequence in self.running.values() if sequence.offered]
        if sum(sequence.offered for sequence in ready) > self.limits.draws:
            for sequence in ready:  # A prompt has arrived since these were made.
                sequence.guesses = []
        decoding = [sequence for sequence in ready if sequence.is_decoding]
        prompts = [sequence for sequence in ready if not sequence.is_decoding]
        return decoding, sorted(prompts, key=lambda sequence: sequence.turn)

    def _fill(self, decoding: list[TokenSequence], prompts: list[TokenSequence]) -> ScheduledStep:
        for sequence in prompts:
            self._restore(sequence)
        prompts = [sequence for sequence in prompts if not self._should_wait(sequence)]
        ready = decoding + prompts
        step, rows = ScheduledStep(), self._rows_for(ready, len(decoding))
        if any(sequence.guesses for sequence in decoding):
            rows = min(rows, self.limits.draws)
        for place, sequence in enumerate(ready, 1):
            # Each that is still to come keeps its claim to a draw, and to a row if it is decoding.
            free_rows = rows - step.rows - max(len(decoding) - place, 0)
            free_draws = self.limits.draws - step.draw_rows - (len(ready) - place)
            if free_rows > 0 and sequence.request in self.running:
                self._feed(sequence, step, free_rows, free_draws)
        return step

    def _restore(self, sequence: TokenSequence) -> None:
        request, skipped = sequence.request, sequence.restore()
        request.shared_tokens = min(request.shared_tokens + skipped, request.prompt_length - 1)
        self._counts["shared_tokens"] += skipped

    def _should_wait(self, sequence: TokenSequence) -> bool:
        """Whether an older sequence is about to save a recurrent state that this one needs."""
        if not self.pools.slots:
            return False
        older = itertools.takewhile(lambda other: other is not sequence, self.running.values())
        return any(other.will_save_for(sequence) for other in older)

    def _rows_for(self, ready: Sequence[TokenSequence], decoding: int) -> int:
        """The size of the step. Rows that would bring much padding are left for the next."""
        reads_logits = any(sequence.request.sampler is None for sequence in ready)
        most = self.limits.logit_rows if reads_logits else self.limits.rows
        rows = min(sum(sequence.offered for sequence in ready), most)
        padded, cheap = bucket(rows), self.limits.cheap_rows
        is_wasteful = padded > cheap and padded - rows >= min(padded // 4, 2 * cheap)
        fewest = decoding + max((sequence.fewest_rows for sequence in ready[decoding:]), default=1)
        return padded // 2 if is_wasteful and padded // 2 >= fewest else rows

    def _feed(self, sequence: TokenSequence, step: ScheduledStep, rows: int, draws: int) -> None:
        """Add a chunk of up to `rows` tokens and `draws` draws, unless there is no room for it."""
        is_prompt = not sequence.is_decoding
        if is_prompt and step.chunks:  # Those in this step may compute more of its prefix.
            self._restore(sequence)
            if self._should_wait(sequence):
                return
        if sequence.slot and not sequence.slot.pool.free:
            sequence.guesses = []
            if not sequence.slot.is_writable:
                return
        end = self._chunk_end(sequence, rows, draws)
        if end <= sequence.stored or not self._take_pages(sequence, step, end):
            return
        chunk = self._chunk(sequence, step, end)
        step.append(chunk)
        sequence.stored, sequence.unread, sequence.guesses = end, chunk, []
        self._counts["guessed_tokens"] += chunk.guesses
        if is_prompt:
            sequence.turn = next(self._turns)
            self._counts["prompt_tokens"] += len(chunk.tokens)
        # A step with a longer chunk stores all its rows before any attends, so others may share
        # these pages at once. A step of single rows makes no such promise.
        if len(chunk.tokens) > 1:
            sequence.publish_pages()

    def _chunk_end(self, sequence: TokenSequence, rows: int, draws: int) -> int:
        request, position = sequence.request, sequence.stored
        end = position + min(sequence.offered, rows)
        if request.sampler:
            end = min(end, max(position, request.wanted) + draws)
        if picture := request.pictures.broken_by(end):
            return picture.start
        # A recurrent state can be saved only at the end of a page, and a prompt may be preempted.
        whole_pages = end - end % PAGE_TOKENS
        if sequence.slot and position < whole_pages and end <= request.wanted:
            return whole_pages
        return end

    def _chunk(self, sequence: TokenSequence, step: ScheduledStep, end: int) -> Chunk:
        request, position = sequence.request, sequence.stored
        draws = max(end - max(position, request.wanted), 0) if request.sampler else 0
        pages = [table.pages for table in sequence.tables]
        tokens = request.tokens[position:end]
        chunk = Chunk(request, tokens, position, step.rows, draws, step.draw_rows, pages)
        unknown = end - position - len(tokens)
        if sequence.guesses:
            chunk.tokens += sequence.guesses[:unknown]
            chunk.guesses = unknown
        elif unknown and sequence.unread:
            chunk.tokens.append(0)  # The device puts the token in its place.
            chunk.follows = sequence.unread.draw_row
        if sequence.slot:
            chunk.slots = sequence.slot.advance(keep_previous=chunk.guesses > 0)
        return chunk

    def _take_pages(self, sequence: TokenSequence, step: ScheduledStep, end: int) -> bool:
        """False if it has to sit this step out, because nobody younger can make room."""
        for table in sequence.tables:
            table.slide(sequence.stored)
        while not all(table.can_hold(end) for table in sequence.tables):
            if refusal := self._refusal(end):  # The pool has stopped growing.
                sequence.request.fail(refusal)
                return False
            victim = self._youngest_idle(step, younger_than=sequence)
            if victim is None:
                return False
            self._counts["preemptions"] += victim.stored > 0
            self._preempt(victim)
        for table in sequence.tables:
            table.hold(end)
        if sequence.request.guess_sources:
            sequence.hold_if_free(end + 1 + MOST_GUESSES)
        return True

    def _youngest_idle(
        self, step: ScheduledStep, younger_than: TokenSequence
    ) -> TokenSequence | None:
        busy = {chunk.request for chunk in step.chunks}
        for sequence in reversed(self.running.values()):
            if sequence is younger_than:
                break
            if sequence.request not in busy:
                return sequence
        return None

    # What a step gave.

    def _count_drawn(self, chunk: Chunk) -> None:
        request = chunk.request
        drawn = len(request.tokens) - max(chunk.first_drawn + 1, request.prompt_length)
        if chunk.draws and drawn > 0:
            self._counts["generated_tokens"] += drawn
            self._counts["accepted_tokens"] += drawn - 1

    def _complete_chunk(self, sequence: TokenSequence, chunk: Chunk) -> None:
        if sequence.unread is chunk:
            sequence.unread = None
        chunk.request.pictures.drop_rows_before(sequence.stored)
        if chunk.guesses:
            # The positions of wrong guesses are written again.
            sequence.stored = chunk.position + chunk.right_tokens
            if sequence.guess_source:
                sequence.guess_source.note(chunk.guesses, max(chunk.right_tokens - 1, 0))
        if not chunk.request.is_over:
            return
        if sequence.stored < chunk.end:
            sequence.publish_pages()  # Its recurrent state was not cut back, so it is of no use.
        else:
            sequence.save()
        self._stop(sequence)
