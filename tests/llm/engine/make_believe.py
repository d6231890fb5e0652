"""A model and a device in plain Python, which object whenever a step reads the wrong state.

What a token stores is a hash of the whole text up to it, and the next token follows from that.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.requests import Pick

END = 0
#: The guess that is always wrong, and the one that a constraint forbids.
WRONG, FORBIDDEN = 9, 8


def states_of(tokens):
    states = [0]
    for token in tokens:
        states.append(hash((states[-1], token)))
    return states[1:]


def next_token(state):
    return END if state % 97 == 0 else 1 + state % 3


def answer_to(prompt, max_tokens):
    state, answer = states_of(prompt)[-1], []
    while len(answer) < max_tokens and END not in answer:
        answer.append(next_token(state))
        state = hash((state, answer[-1]))
    return answer


class Piece(NamedTuple):
    token: int
    finish_reason: str | None


class Consumer:
    """A mask is the number of tokens of the answer that come before it."""

    def __init__(self, constrained=False):
        self.constrained, self.count = constrained, 0

    def masks(self, guesses):
        if not self.constrained:
            return [None] * (1 + len(guesses))
        allowed = [*guesses, FORBIDDEN].index(FORBIDDEN)
        return [np.array([self.count + ahead], np.uint32) for ahead in range(1 + allowed)]

    def push(self, pick, is_last):
        self.count += 1
        return Piece(pick.token, "over" if is_last or pick.token == END else None)


class Outcome(NamedTuple):
    states: dict

    def pick(self, chunk, index):
        state = self.states[chunk][len(chunk.tokens) - chunk.draws + index]
        return Pick(next_token(state), state, {})

    def logits(self, chunk):
        return np.array(self.states[chunk])[:, None] % 1000


class Device:
    def __init__(self, scheduler):
        self.limits, self.pools = scheduler.limits, scheduler.pools
        #: For each pool, a row for each page. A slot has its state in the first column.
        self.memories = [np.zeros((p.allocated, PAGE_TOKENS), np.int64) for p in self.pools.all]
        self.picks, self.counts = {}, Counter()

    @property
    def allocated(self):
        return [len(memory) for memory in self.memories]

    def run(self, step, trouble=None):
        self._check_shape(step)
        self._move_pages(step, can_grow=trouble != "is full")
        texts = {chunk: states_of(self._text(chunk)) for chunk in step.chunks}
        # Only a step with a longer chunk stores all its rows before any attends.
        if step.rows == len(step.chunks):
            self._attend(texts, own=False)
        for chunk, states in texts.items():
            for number, _ in enumerate(self.pools.kv):
                places = self._places(chunk, number, chunk.position, chunk.end)
                self.memories[number][places] = (
                    -1 if trouble == "fails" else states[chunk.position :]
                )
        if trouble == "fails":
            raise ArithmeticError("the device failed")
        self._attend(texts, own=True)
        if self.pools.slots:
            self._recur({chunk: texts[chunk][: chunk.end] for chunk in step.chunks})
        outcome = Outcome({chunk: states[chunk.position :] for chunk, states in texts.items()})
        self.picks = {
            chunk.draw_row + index: outcome.pick(chunk, index).token
            for chunk in step.chunks
            for index in range(chunk.draws)
        }
        return outcome

    def cut_back(self, step):
        wrong = [c for c in step.chunks if c.guesses and c.right_tokens < len(c.tokens)]
        wrong = [chunk for chunk in wrong if not chunk.request.is_over]
        if self.pools.slots:
            self.counts["cut back"] += len(wrong)
            self._recur({chunk: states_of(chunk.request.tokens[:-1]) for chunk in wrong})

    def _move_pages(self, step, can_grow):
        for number, pages in enumerate(step.allocated):
            if more := pages - len(self.memories[number]):
                if not can_grow:
                    raise MemoryError
                self.memories[number] = np.pad(self.memories[number], [(0, more), (0, 0)])
                self.counts["grown"] += 1
        for memory, transfers in zip(self.memories, step.transfers, strict=True):
            for page, copy, to_host in transfers:
                if to_host:
                    copy.parts.append(memory[page].copy())
                else:
                    (memory[page],) = copy.parts
                    self.counts["pages from the host"] += 1

    def _text(self, chunk):
        fed = chunk.tokens if chunk.follows is None else [self.picks[chunk.follows]]
        assert len(chunk.request.tokens) >= chunk.position
        return chunk.request.tokens[: chunk.position] + fed

    def _places(self, chunk, pool, first, end):
        pages, offsets = np.divmod(np.arange(first, end), PAGE_TOKENS)
        return chunk.pages[pool][pages], offsets

    def _attend(self, texts, own):
        for chunk, states in texts.items():
            end = chunk.end if own else chunk.position
            for number, pool in enumerate(self.pools.kv):
                first = max(chunk.position - pool.window + 1, 0) if pool.window else 0
                found = self.memories[number][self._places(chunk, number, first, end)]
                assert found.tolist() == states[first:end]

    def _recur(self, texts):
        """All sequences run at once, so none may read a slot that another writes."""
        slots, written = self.memories[-1][:, 0], [chunk.slots[1] for chunk in texts]
        assert len(set(written)) == len(written)
        for chunk, states in texts.items():
            source, target = chunk.slots
            assert source == target or source not in written
            if chunk.position:
                assert slots[source] == states[chunk.position - 1]
            slots[target] = states[-1]

    def _check_shape(self, step):
        assert len(step.chunks) <= self.limits.sequences
        assert step.rows <= (self.limits.logit_rows if step.reads_logits else self.limits.rows)
        assert step.draw_rows <= self.limits.draws
        assert not step.has_guesses or step.rows <= self.limits.draws
        row = draw_row = 0
        for chunk in step.chunks:
            request = chunk.request
            assert (chunk.row, chunk.draw_row) == (row, draw_row)
            assert 1 <= len(chunk.tokens) <= (request.chunk or self.limits.rows)
            assert chunk.end <= request.capacity
            for position in range(chunk.first_drawn, chunk.end) if request.is_constrained else ():
                assert request.mask_after(position)[0] == position + 1 - request.prompt_length
            row, draw_row = row + len(chunk.tokens), draw_row + max(chunk.draws, 1)
        assert (step.rows, step.draw_rows) == (row, draw_row)
