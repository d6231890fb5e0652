"""`Program`: a compiled graph, as users see it."""

from collections.abc import Mapping
from concurrent.futures import Future

from trueno.core.errors import InvalidValueError
from trueno.graph.drawing import Drawing
from trueno.runtime.plan import GraphExecResult, Plan
from trueno.runtime.profile import Profile
from trueno.runtime.worker import finished


class Program:
    """What `Device.compile` returns. Tasks and threads may run it at the same time."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.device = plan, plan.device

    @property
    def n_launches(self) -> int:
        """The kernels in one run."""
        return len(self._plan.launches)

    async def run(
        self, inputs: Mapping[str, object] | None = None, *, on_device: bool = False
    ) -> GraphExecResult:
        """Run once, on arrays or `Buffer`s. With `on_device`, the outputs are new `Buffer`s."""
        return await finished(self._run(inputs, on_device))

    def run_sync(
        self, inputs: Mapping[str, object] | None = None, *, on_device: bool = False
    ) -> GraphExecResult:
        return self._run(inputs, on_device).result()

    def profile(self, inputs: Mapping[str, object] | None = None, *, repeats: int = 3) -> Profile:
        """Time each kernel on the device: the fastest of `repeats` runs, after one to warm up.

        Without `inputs` it uses those of the last run, or zeros.
        """
        if repeats < 1:
            raise InvalidValueError(f"repeats must be at least 1, not {repeats}")
        plan = self._plan
        feeds = {} if inputs is None else plan.checked(inputs)
        return plan.executor.worker.call(plan.profile, feeds, repeats)

    def draw(self) -> Drawing:
        """The graph as it runs: after fusion, without the nodes that no output needs."""
        return self._plan.drawing

    def _run(self, inputs: Mapping[str, object] | None, on_device: bool) -> Future[GraphExecResult]:
        plan = self._plan
        feeds = plan.checked(inputs)
        return plan.executor.worker.submit(lambda: plan.start(feeds, plan.outputs, on_device)())

    def __repr__(self) -> str:
        return (
            f"Program({self.n_launches} launches, inputs={list(self._plan.leaves)}, "
            f"outputs={list(self._plan.outputs)}, on {self.device.info})"
        )

    def _repr_markdown_(self) -> str:
        return self.draw().markdown


def plan_of(program: Program) -> Plan:
    return program._plan
