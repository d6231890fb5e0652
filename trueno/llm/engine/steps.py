"""A model on a device: a plan for each shape of step, and the inputs that make it that step.

A plan also fixes sizes that start small and double when a step needs more: the pools, the longest
sequence, and the tokens that have a penalty. All plans are then made again, from the same kernels.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trueno.backends.selection import DeviceChain
from trueno.core.errors import OutOfMemoryError
from trueno.core.progress import progress
from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING
from trueno.llm.engine.draws import Draws, add_draws, sampling_feeds, wanted_outputs
from trueno.llm.engine.head import HeadRunner
from trueno.llm.engine.plans import Planner, PlanSizes, StepPlan, StepShape, padded, start_plan
from trueno.llm.engine.rollback import Rollback
from trueno.llm.engine.sampling import MOST_BIASES
from trueno.llm.engine.scheduler import ScheduledStep, StepLimits, bucket
from trueno.llm.engine.sizes import SHORT_CONTEXT, products_in
from trueno.llm.engine.speculation import MOST_GUESSES
from trueno.llm.engine.states import DeviceState
from trueno.llm.engine.towers import TowerRunner
from trueno.llm.models.network import Network
from trueno.llm.models.trace import BothWays
from trueno.llm.vision.projector import Projector
from trueno.runtime.buffer import Buffer
from trueno.runtime.carried import Carried
from trueno.runtime.executor import executor_of

#: Draws cost a pass of the output matrix each, so few are not padded to many.
_DRAW_COUNTS = (1, 8, 64)


class PoolsAreFullError(OutOfMemoryError):
    """The device lacks the memory that the pools were promised. Nothing of the step has run."""


class PreparedStep(NamedTuple):
    """A step with its inputs, which no longer depend on its requests."""

    step: ScheduledStep
    shape: StepShape
    feeds: dict[str, Any]
    #: Whether `submit` will take a while: to compile, to copy pages, or to run the step itself.
    is_slow: bool


class StepRunner:
    """`submit`, `cut_back` and what `submit` returns need the device's worker."""

    def __init__(
        self,
        network: Network,
        weights: dict[str, Buffer],
        state: DeviceState,
        limits: StepLimits,
        planner: Planner,
    ) -> None:
        self.device, self.network, self.weights = state.device, network, weights
        self.state, self.budget, self._limits = state, state.budget, limits
        self._executor, self._planner = executor_of(self.device), planner
        reach = min(SHORT_CONTEXT, self.budget.context)
        self._sizes = PlanSizes(reach, edits_per_row=reach + MOST_BIASES)
        self.head: HeadRunner | None = None
        if network.head:
            self.head = HeadRunner(network.head, network.vocab_size, weights, state, self._planner)
        self.tower: TowerRunner | None = None
        self._plans: dict[StepShape, StepPlan] = {}
        self._rollbacks: dict[StepShape, StepPlan] = {}
        #: The tokens that the latest step draws.
        self._picks: Buffer | None = None
        #: Each waits for a submit that has no results. The next step that is read calls them.
        self._unawaited: list[Callable[[], object]] = []

    def add_tower(self, projector: Projector, chain: DeviceChain) -> None:
        if projector.both_ways is not BothWays.NOWHERE:
            projector.most_tokens = min(projector.most_tokens, self._limits.most_unbreakable)
        self.tower = TowerRunner(projector, chain)

    def prepare(self, step: ScheduledStep) -> PreparedStep:
        has_pictures = any(c.request.pictures.affects(c.position, c.end) for c in step.chunks)
        shape = self._shape_of(step)._replace(has_pictures=has_pictures)
        self._extend_reach(step)
        feeds = self._feeds(shape, step)
        while len(feeds.get("edits", ())) > shape.chunks * self._sizes.edits_per_row:
            self._sizes = self._sizes._replace(edits_per_row=2 * self._sizes.edits_per_row)
            self._drop_plans()
        moves_pages = any(step.transfers) or self.state.must_grow(step.allocated)
        is_slow = moves_pages or shape not in self._plans or not self._executor.driver.queues
        # Between devices, a token goes through the host, and so the last step has to end first.
        waits = self._planner.is_split and any(c.follows is not None for c in step.chunks)
        return PreparedStep(step, shape, feeds, is_slow or waits)

    def submit(self, prepared: PreparedStep) -> Callable[[], Draws]:
        """Queue a step. The result waits for it; call that once."""
        step = prepared.step
        self._move_pages(step)
        plan = self.plan_of(prepared.shape)
        # A token that has not been read goes from the last step to this one on the device.
        unread = [(c.follows, c.row) for c in step.chunks if c.follows is not None]
        carried = {"tokens": Carried(self._picks, unread)} if unread and self._picks else {}
        earlier, self._unawaited = self._unawaited, []
        wait = start_plan(plan, prepared.feeds, wanted_outputs(step), carried)
        self._picks = plan.outputs["picks"]
        if self.head:
            self._unawaited += self.head.follow(
                step, prepared.shape, prepared.feeds, plan.outputs, self._sizes
            )

        def outcome() -> Draws:
            for other in earlier:
                other()
            return Draws(wait().outputs)

        return outcome

    def cut_back(self, prepared: PreparedStep) -> None:
        """Undo the wrong guesses of the latest step, once its requests have accepted it.

        Pages need no undoing, since the positions of wrong guesses are written again.
        """
        if not prepared.shape.has_rollback:
            return
        positions = padded([], prepared.shape.rows, PADDING)
        for chunk in prepared.step.chunks:
            right = chunk.right_tokens
            if chunk.guesses and right < len(chunk.tokens) and not chunk.request.is_over:
                positions[chunk.row : chunk.row + right] = range(
                    chunk.position, chunk.position + right
                )
        if (positions != PADDING).any():
            plan, feeds = self._rollbacks[prepared.shape], prepared.feeds | {"positions": positions}
            self._unawaited.append(plan.start({name: feeds[name] for name in plan.inputs}, ()))

    def warm(self, shown: bool) -> None:
        """Build every plan that generating can need, and have each kernel run once."""
        shapes = sorted(self._shapes(), key=lambda shape: shape.rows)
        have_run: set[object] = set()
        with progress("Compiling", 2 * len(shapes), "steps", shown) as advance:
            # The others then fit in the temporaries of the largest.
            for shape in reversed(shapes):
                self.plan_of(shape)
                advance(1)
            # Some drivers compile a kernel when it first runs. A step of padding changes nothing.
            for shape in shapes:
                kernels = {launch.kernel for launch in self.plan_of(shape).launches}
                if kernels - have_run:
                    self._executor.worker.call(self._run_padding, shape)
                have_run |= kernels
                advance(1)
            if self.head:
                self._executor.worker.call(self.head.warm, self._plans, self._sizes)

    def reserve(self) -> None:
        """Take the temporaries of the largest step now, so that no request finds them missing."""
        self.plan_of(StepShape(self._limits.rows, self._limits.draws))

    def close(self) -> None:
        self.state.close()
        self._drop_plans()
        self.weights, self.head, self._picks, self._unawaited = {}, None, None, []
        self.tower = None
        self._planner = Planner([self.device])  # The old one knows of weights.

    def plan_of(self, shape: StepShape) -> StepPlan:
        if shape not in self._plans:
            g = self._graph(shape)
            rollback = Rollback(g, self.state.recurrent_buffers) if shape.has_rollback else None
            products = products_in(shape.rows, self.network, self._sizes.reach)
            plan = self._planner.plan(g, shape.rows, products)
            if rollback:
                self._rollbacks[shape] = self._planner.plan(rollback.graph(plan.outputs))
            self._plans[shape] = plan
        return self._plans[shape]

    def _drop_plans(self) -> None:
        self._plans, self._rollbacks = {}, {}
        if self.head:
            self.head.drop_plans()

    def _extend_reach(self, step: ScheduledStep) -> None:
        """Far enough for the step, and for the guesses that may follow it."""
        longest = max((chunk.end for chunk in step.chunks), default=0)
        if any(chunk.request.guess_sources for chunk in step.chunks):
            longest += MOST_GUESSES
        while self._sizes.reach < min(longest, self.budget.context):
            reach = min(2 * self._sizes.reach, self.budget.context)
            self._sizes = self._sizes._replace(reach=reach)
            self._drop_plans()

    def _move_pages(self, step: ScheduledStep) -> None:
        if self.state.must_grow(step.allocated):
            while self._unawaited:
                self._unawaited.pop(0)()
            self._drop_plans()
            try:
                self.state.grow(step.allocated)
            except OutOfMemoryError as error:
                raise PoolsAreFullError(str(error)) from None
        for pool, transfers in enumerate(step.transfers):
            self.state.transfer(pool, transfers)

    def _shape_of(self, step: ScheduledStep) -> StepShape:
        rows = bucket(step.rows)
        if step.rows == len(step.chunks):
            return StepShape(rows, keeps_logits=step.reads_logits)
        if step.has_guesses and self.budget.slot_bytes:
            return StepShape(rows, rows, step.reads_logits, has_rollback=True)
        return StepShape(rows, self._padded_draws(rows, step.draw_rows), step.reads_logits)

    def _padded_draws(self, rows: int, draws: int) -> int:
        enough = next((count for count in _DRAW_COUNTS if count >= draws), rows)
        return min(enough, rows, self._limits.draws)

    def _shapes(self) -> Iterator[StepShape]:
        limits = self._limits
        for rows in (1 << power for power in range(limits.rows.bit_length())):
            if rows <= bucket(limits.sequences):
                yield StepShape(rows)
            if rows > 1:
                counts = {self._padded_draws(rows, n) for n in (*_DRAW_COUNTS, limits.draws)}
                yield from (StepShape(rows, count) for count in counts)
            # Larger steps with guesses use the same kernels as those without.
            if 1 < rows <= 1 + MOST_GUESSES and self.budget.slot_bytes:
                yield StepShape(rows, rows, has_rollback=True)

    def _run_padding(self, shape: StepShape) -> None:
        step = ScheduledStep()
        self.submit(PreparedStep(step, shape, self._feeds(shape, step), is_slow=True))()

    def _graph(self, shape: StepShape) -> ComputeGraph:
        g = ComputeGraph()
        tokens = g.input("tokens", shape.rows, "i32")
        positions = g.input("positions", shape.rows, "i32")
        starts = drawn_rows = None
        if shape.draws:
            starts = g.input("starts", shape.draws + 1, "i32")
            drawn_rows = g.input("drawn rows", shape.draws, "i32")
        views = self.state.views(g, positions, (shape.chunks, self._sizes.pages), starts)
        wanted_rows = None if shape.keeps_logits else drawn_rows
        pictures = self.tower.inputs(g, shape.rows) if self.tower and shape.has_pictures else None
        logits, hidden = self.network.forward_with_hidden(
            g, self.weights, tokens, positions, views, wanted_rows, self._sizes.reach, pictures
        )
        if self.head:
            g.output("hidden", hidden)
        if shape.keeps_logits:
            g.output("logits", logits)
            if drawn_rows is not None:
                logits = g.get_rows(logits, drawn_rows)
        add_draws(g, self.network.drawable(g, logits), tokens, self._sizes.edits_per_row)
        return g

    def _feeds(self, shape: StepShape, step: ScheduledStep) -> dict[str, Any]:
        chunks = step.chunks
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.position, chunk.end)]
        feeds: dict[str, Any] = {
            "tokens": padded(tokens, shape.rows, 0),
            "positions": padded(positions, shape.rows, PADDING),
            **sampling_feeds(step, shape.chunks, self.network.vocab_size),
            **self.state.feeds(chunks, self._sizes.pages),
        }
        if self.tower and shape.has_pictures:
            feeds |= self.tower.feeds(chunks, feeds["tokens"])
        if shape.draws:
            drawn_rows: list[int] = []
            for chunk in chunks:
                end = chunk.row_of(chunk.end)
                drawn_rows += range(end - max(chunk.draws, 1), end)
            feeds["starts"] = padded([chunk.row for chunk in chunks], shape.draws + 1, step.rows)
            feeds["drawn rows"] = padded(drawn_rows, shape.draws, 0)
        return feeds
