"""A model and a device in plain Python, which object whenever a step reads the wrong state.

What a token stores is a hash of the whole text up to it, and the next token follows from that.
"""

from typing import NamedTuple

import numpy as np

from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.requests import Pick

END = 0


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


class Reader:
    def __init__(self, constrained=False):
        self.constrained, self.count = constrained, 0

    def mask(self):
        return np.array([self.count], np.uint32)

    def push(self, pick, is_last):
        self.count += 1
        return Piece(pick.token, "over" if is_last or pick.token == END else None)


class Outcome(NamedTuple):
    states: dict

    def pick(self, run, index):
        state = self.states[run][len(run.tokens) - run.picks + index]
        return Pick(next_token(state), state, {})

    def logits(self, run):
        return np.array(self.states[run])[:, None] % 1000


class Device:
    def __init__(self, scheduler):
        self.bounds, self.pools = scheduler.bounds, scheduler.pools
        self.memories = [np.zeros((pool.size, PAGE_TOKENS), np.int64) for pool in self.pools]
        self.slots, self.picks = {}, {}

    def run(self, step, fails=False):
        self._check_shape(step)
        texts = {run: states_of(self._text(run)) for run in step.runs}
        # Only a step with a longer run stores all its rows before any attends.
        if step.rows == len(step.runs):
            self._attend(texts, own=False)
        for run, states in texts.items():
            for memory, places in self._places(run, lambda pool, run=run: run.position, run.end):
                memory[places] = -1 if fails else states[run.position :]
        if fails:
            raise ArithmeticError("the device failed")
        self._attend(texts, own=True)
        for run, states in texts.items():
            if self.bounds.is_recurrent and run.position:
                assert self.slots[run.request.slot] == states[run.position - 1]
            self.slots[run.request.slot] = states[-1]
        outcome = Outcome({run: states[run.position :] for run, states in texts.items()})
        self.picks = {
            run.pick_row + index: outcome.pick(run, index).token
            for run in step.runs
            for index in range(run.picks)
        }
        return outcome

    def _text(self, run):
        fed = run.tokens if run.follows is None else [self.picks[run.follows]]
        assert len(run.request.tokens) >= run.position
        return run.request.tokens[: run.position] + fed

    def _places(self, run, first_in, end):
        for memory, table in zip(self.memories, run.request.tables, strict=True):
            pages, slots = np.divmod(np.arange(first_in(table.pool), end), PAGE_TOKENS)
            yield memory, (table.pages[pages], slots)

    def _attend(self, texts, own):
        for run, states in texts.items():

            def first_in(pool, run=run):
                return max(run.position - pool.window + 1, 0) if pool.window else 0

            end = run.end if own else run.position
            for memory, places in self._places(run, first_in, end):
                assert memory[places].tolist() == states[end - len(places[0]) : end]

    def _check_shape(self, step):
        requests = [run.request for run in step.runs]
        assert len({request.slot for request in requests}) == len(requests)
        assert len(requests) <= self.bounds.sequences
        reads_logits = any(request.sampler is None for request in requests)
        assert step.rows <= (self.bounds.logit_rows if reads_logits else self.bounds.rows)
        assert step.pick_rows <= self.bounds.picks
        row = pick_row = 0
        for run in step.runs:
            assert (run.row, run.pick_row) == (row, pick_row)
            assert 1 <= len(run.tokens) <= (run.request.chunk or self.bounds.rows)
            assert run.end <= run.request.capacity
            if run.picks and run.request.mask is not None:
                assert (run.picks, run.request.mask[0]) == (1, run.end - run.request.prompt_length)
            row, pick_row = row + len(run.tokens), pick_row + max(run.picks, 1)
        assert (step.rows, step.pick_rows) == (row, pick_row)
