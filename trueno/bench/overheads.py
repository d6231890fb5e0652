"""What one submit and a warm pipeline cache save, on work too small to hide either."""

from collections.abc import Callable, Iterator

from trueno.batch import BufferId
from trueno.bench.plan import Plan
from trueno.bench.report import Engine, Figure
from trueno.bench.timing import seconds_of, warm_median
from trueno.check.random_batch import RandomBatch
from trueno.runtime.device import Device
from trueno.runtime.pipelines import PipelineCache

SECTIONS = ("batching", "pipelines")
_OPS, _VALUES = 64, 4096


def measure(device: Device, plan: Plan) -> Iterator[Figure]:
    def timed(section: str, name: str, work: Callable[[], object]) -> Figure:
        seconds = warm_median(lambda: seconds_of(work), plan.scale.samples)
        return Engine.of(device).figure(section, "small batches", name, seconds * 1e3, "ms")

    def batch_of(ops: int) -> RandomBatch:
        batch = RandomBatch(device)
        x = batch.normal(_VALUES)
        for _ in range(ops):
            x = batch.tanh(x)
        return batch

    if plan.wants("batching"):
        whole, singles = batch_of(_OPS), [batch_of(1) for _ in range(_OPS)]

        def one_by_one() -> None:
            for single in singles:
                single.execute_sync()

        yield (together := timed("batching", f"{_OPS} ops in one batch", whole.execute_sync))
        apart = timed("batching", f"{_OPS} ops, a submit each", one_by_one)
        yield apart.against(together.value, "one batch")

    if plan.wants("pipelines"):

        def new_batch(cache: PipelineCache) -> None:
            batch = RandomBatch(device)
            feed_forward(batch)
            batch.execute_with_cache_sync(cache)

        kept = PipelineCache()
        yield (warm := timed("pipelines", "new FFN batch, warm cache", lambda: new_batch(kept)))
        cold = timed("pipelines", "new FFN batch, cold cache", lambda: new_batch(PipelineCache()))
        yield cold.against(warm.value, "warm")


def feed_forward(b: RandomBatch) -> BufferId:
    x = b.normal(4, 64)
    gate, up = b.matmul(x, b.normal(64, 128)), b.matmul(x, b.normal(64, 128))
    return b.matmul(b.mul(b.silu(gate), up), b.normal(128, 64))
