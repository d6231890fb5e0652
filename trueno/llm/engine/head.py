"""Runs a model's own draft head, which guesses from the hidden states of the latest step.

Hidden states and logits stay on the device. All the guesses of a round come from one submit, in
which each is drawn and then fed to the head for the next.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING
from trueno.graph.handle import NodeId
from trueno.llm.engine.draws import DrawOperands, draw_inputs, draw_tokens
from trueno.llm.engine.plans import Planner, PlanSizes, StepPlan, StepShape, padded, start_plan
from trueno.llm.engine.requests import Chunk, DraftRequest, Request
from trueno.llm.engine.scheduler import ScheduledStep, bucket
from trueno.llm.engine.states import DeviceState
from trueno.llm.models.heads import Head
from trueno.runtime.buffer import Buffer
from trueno.runtime.carried import Carried

#: The logit of a token that the head does not guess among. A grammar may still force it.
_UNLIKELY = -1e4


class _Latest(NamedTuple):
    """The step that was submitted last."""

    chunks: Mapping[Request, Chunk]
    #: The model's residual stream, for each of the step's rows.
    hidden: Buffer
    sizes: PlanSizes


class HeadRunner:
    """A `Drafter`. Its methods need the device's worker."""

    def __init__(
        self,
        head: Head,
        vocab_size: int,
        weights: Mapping[str, Buffer],
        state: DeviceState,
        planner: Planner,
    ) -> None:
        self._head, self._vocab_size, self._weights = head, vocab_size, weights
        self._state, self._planner = state, planner
        self._catch_up_plans: dict[StepShape, StepPlan] = {}
        #: By the number of sequences, and of guesses for each.
        self._draft_plans: dict[tuple[int, int], StepPlan] = {}
        self._latest: _Latest | None = None
        # For each token, the column of the head's logits. One more column stands for all others.
        columns = np.full(vocab_size, len(head.tokens), np.int32)
        columns[head.tokens] = np.arange(len(head.tokens))
        self._columns = state.device.upload(columns, "i32")

    def follow(
        self,
        step: ScheduledStep,
        shape: StepShape,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Buffer],
        sizes: PlanSizes,
    ) -> list[Callable[[], object]]:
        """Call it as soon as a step is submitted. The results wait for what this has queued.

        A head with a cache needs a key and a value for every token, the prompt's too.
        """
        self._latest = _Latest({c.request: c for c in step.chunks}, outputs["hidden"], sizes)
        sources = (source for chunk in step.chunks for source in chunk.request.guess_sources)
        if not (self._head.keeps_state and any(source.drafter is self for source in sources)):
            return []
        # Each row is paired with the token after it. Where that is drawn, the device has it first.
        following, drawn = padded([], shape.rows, 0), []
        for chunk in step.chunks:
            known = chunk.request.tokens[chunk.position + 1 : chunk.first_drawn + 1]
            following[chunk.row : chunk.row + len(known)] = known
            first_row = chunk.row_of(chunk.first_drawn)
            drawn += [(chunk.draw_row + n, first_row + n) for n in range(chunk.draws)]
        plan = self._catch_up_plan(shape, self._latest)
        feeds = {**feeds, "tokens": following, "hidden": outputs["hidden"]}
        carried = {"tokens": Carried(outputs["picks"], drawn)}
        return [start_plan(plan, feeds, (), carried)]

    def draft(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        latest = self._latest
        possible = [each for each in wanted if latest and _can_draft(each.request, latest)]
        if not (latest and possible):
            return [[] for _ in wanted]
        rows, length = bucket(len(possible)), max(each.length for each in possible)
        plan = self._draft_plan(rows, length, latest)
        # The last token has not been fed yet, so the hidden state is that of the one before it.
        moves = []
        for row, (request, _) in enumerate(possible):
            moves.append((latest.chunks[request].row_of(len(request.tokens) - 2), row))
        carried = {"hidden": Carried(latest.hidden, moves)}
        feeds = self._draft_feeds(possible, rows, length, latest)
        names = [f"guesses {number}" for number in range(length)]
        outputs = start_plan(plan, feeds, names, carried)().outputs
        tokens = np.stack([outputs[name] for name in names])
        guesses = {
            each.request: tokens[: each.length, n].tolist() for n, each in enumerate(possible)
        }
        return [guesses.get(request, []) for request, _ in wanted]

    def warm(self, steps: Mapping[StepShape, StepPlan], sizes: PlanSizes) -> None:
        """Have each kernel run once that can follow these steps. Call it before any request."""
        for shape, step in steps.items():
            latest = _Latest({}, step.outputs["hidden"], sizes)
            if self._head.keeps_state:
                self._catch_up_plan(shape, latest).start({}, ())()
            if shape.draws is None:
                # A first guess and a later one start from different hidden states.
                self._draft_plan(shape.rows, 2, latest).start({}, ())()

    def drop_plans(self) -> None:
        self._catch_up_plans, self._draft_plans = {}, {}

    def _catch_up_plan(self, shape: StepShape, latest: _Latest) -> StepPlan:
        """It has no outputs, so the head runs only as far as the write to its cache."""
        shape = StepShape(shape.rows, shape.draws)
        if shape not in self._catch_up_plans:
            g = ComputeGraph()
            tokens, hidden = self._inputs(g, shape.rows, latest)
            positions = g.input("positions", shape.rows, "i32")
            starts = g.input("starts", shape.draws + 1, "i32") if shape.draws else None
            views = self._state.views(g, positions, (shape.chunks, latest.sizes.pages), starts)
            self._head.forward(g, self._weights, tokens, hidden, positions, views)
            self._catch_up_plans[shape] = self._planner.plan(g)
        return self._catch_up_plans[shape]

    def _draft_plan(self, rows: int, length: int, latest: _Latest) -> StepPlan:
        if (rows, length) not in self._draft_plans:
            g = ComputeGraph()
            tokens, hidden = self._inputs(g, rows, latest)
            edits_and_masks = draw_inputs(g, rows, self._vocab_size, latest.sizes.edits_per_row)
            for number in range(length):
                positions = g.input(f"positions {number}", rows, "i32")
                views = self._state.views(g, positions, (rows, latest.sizes.pages), starts=None)
                logits, hidden = self._head.forward(
                    g, self._weights, tokens, hidden, positions, views
                )
                logits = self._for_all_tokens(g, logits)
                picks, *_ = draw_tokens(g, logits, f"settings {number}", edits_and_masks, tokens)
                tokens = picks[0]
                g.output(f"guesses {number}", tokens)
            self._draft_plans[rows, length] = self._planner.plan(g)
        return self._draft_plans[rows, length]

    def _inputs(self, g: ComputeGraph, rows: int, latest: _Latest) -> tuple[NodeId, NodeId]:
        hidden = g.input("hidden", (rows, latest.hidden.shape[1]))
        return g.input("tokens", rows, "i32"), self._head.start(g, self._weights, hidden)

    def _for_all_tokens(self, g: ComputeGraph, logits: NodeId) -> NodeId:
        """A token's noise goes by its column. With the model's noise, a head that agrees on the
        odds draws the same token."""
        if logits.shape[1] == self._vocab_size:
            return logits
        others = g.constant(np.full((logits.shape[0], 1), _UNLIKELY))
        widened: NodeId = g.concat([logits, others], axis=1)[:, g.constant(self._columns)]
        return widened

    def _draft_feeds(
        self, wanted: Sequence[DraftRequest], rows: int, length: int, latest: _Latest
    ) -> dict[str, Any]:
        chunks = [latest.chunks[request] for request, _ in wanted]
        feeds: dict[str, Any] = self._state.feeds(chunks, latest.sizes.pages)
        feeds["tokens"] = padded([request.tokens[-1] for request, _ in wanted], rows, 0)
        operands = DrawOperands(self._vocab_size)
        for number in range(length):
            positions, settings = [], []
            for request, own_length in wanted:
                fed = len(request.tokens) - 2
                position = fed + number if self._head.keeps_state else fed
                positions.append(position if number < own_length else PADDING)
                settings.append(operands.settings(request, fed + 1 + number))
            feeds[f"positions {number}"] = padded(positions, rows, PADDING)
            feeds[f"settings {number}"] = operands.settings_feed(settings, rows)
        return feeds | operands.feeds()


def _can_draft(request: Request, latest: _Latest) -> bool:
    """The hidden states of a request that sat out the latest step are gone."""
    edits = len(request.sampler.edits) if request.sampler else 0
    return request in latest.chunks and edits <= latest.sizes.edits_per_row
