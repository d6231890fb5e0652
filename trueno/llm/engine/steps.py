"""A model's weights and KV pool on a device, and a program for each bucket of token counts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING, PAGE_TOKENS
from trueno.graph.ops.sampling import Sample
from trueno.llm.engine.draws import Draws, sampling_feeds
from trueno.llm.engine.scheduler import Step, bucket
from trueno.llm.models.network import Network
from trueno.llm.models.state import Kv
from trueno.runtime.device import Device
from trueno.runtime.executor import executor_of
from trueno.runtime.kv_cache import KvCache
from trueno.runtime.memory import ceil_div
from trueno.runtime.program import Program, plan_of

#: "decode" has a row for each of several sequences. The others have a run of one sequence, and
#: give logits for its last token ("prompt") or for all ("score").
Kind = Literal["decode", "prompt", "score"]
#: "next" is each row's likeliest token.
Output = Literal["next", "logits"]
#: Waits for a step, and returns its outputs. Call it once.
Pending = Callable[[], dict[str, NDArray[Any]]]

_FEWEST_CHUNK_TOKENS, _MOST_CHUNK_TOKENS = 8, 512


class Steps:
    def __init__(
        self,
        device: Device,
        model: Network,
        *,
        context: int,
        pool_pages: int,
        kv_dtype: str,
    ) -> None:
        self.device, self.model = device, model
        self.context, self.vocab_size = context, model.vocab_size
        self.table_pages = ceil_div(context, PAGE_TOKENS)
        self._caches = [
            KvCache(
                device,
                pool_pages * PAGE_TOKENS,
                kv_heads=kv.kv_heads,
                head_dim=kv.head_dim,
                dtype=kv_dtype,
                style=kv.rotary.style,
                frequencies=kv.rotary.frequencies,
                magnitude=kv.rotary.magnitude,
            )
            for kv in model.states
            if isinstance(kv, Kv)
        ]
        self.weights = model.upload(device)
        self._programs: dict[tuple[Kind, int], Program] = {}
        self._picks = np.zeros((2, 0), np.int32)

    def close(self) -> None:
        self._caches, self.weights, self._programs = [], {}, {}

    def start(self, step: Step) -> Callable[[], Draws]:
        runs = step.runs
        fed = [r.tokens if r.follows is None else [int(self._picks[0, r.follows])] for r in runs]
        tables = [run.request.tables[0].pages.tolist() for run in runs]
        tokens = [token for part in fed for token in part]
        every = np.empty((step.rows, self.vocab_size), np.float32)
        if step.rows == len(runs):
            wait = self.decode(tokens, [run.position for run in runs], tables, ["logits"])
            every[:] = wait()["logits"][: step.rows]
        for run, part, table in zip(runs, fed, tables, strict=True):
            if step.rows > len(runs):
                count = len(part) if run.picks > 1 or not run.request.sampler else 1
                kind: Kind = "score" if count > 1 else "prompt"
                logits = self.extend(kind, part, run.position, table, ["logits"])()["logits"]
                every[run.row + len(part) - count : run.row + len(part)] = logits[:count]
        last = [r.row + len(r.tokens) + i for r in runs for i in range(-max(r.picks, 1), 0)]
        feeds = {"edits": np.zeros((1, 3), np.int32), "masks": np.zeros((1, 1), np.int32)}
        feeds |= sampling_feeds(step, len(last))
        self._picks, ranked, logprobs = Sample().numpy(
            every[last], fed=np.array(tokens, np.int32), **feeds
        )
        outputs = {"picks": self._picks, "ranked": ranked, "logprobs": logprobs, "logits": every}
        return lambda: Draws(outputs)

    def most_tokens(self, kind: Kind) -> int:
        """The largest chunk of one sequence that is a short enough submit, and fits a buffer."""
        limits, model = executor_of(self.device).limits, self.model
        by_work = limits.products_per_submit // model.products
        widest = max(model.widest, model.vocab_size if kind == "score" else 1)
        most = min(max(by_work, _FEWEST_CHUNK_TOKENS), limits.binding_bytes // (4 * widest))
        return min(bucket(max(most, 1) + 1) // 2, _MOST_CHUNK_TOKENS)

    def program(self, kind: Kind, rows: int) -> Program:
        if (kind, rows) not in self._programs:
            g = ComputeGraph()
            tokens, positions = g.input("tokens", rows, "i32"), g.input("positions", rows, "i32")
            tables = (rows, self.table_pages) if kind == "decode" else (self.table_pages,)
            pages = g.input("pages", tables, "i32")
            caches = [cache.at(positions, pages) for cache in self._caches]
            last = g.input("last", 1, "i32") if kind == "prompt" else None
            logits = self.model.forward(g, self.weights, tokens, positions, caches, last)
            g.output("logits", logits)
            g.output("next", g.argmax(logits, -1))
            self._programs[kind, rows] = self.device.compile(g)
        return self._programs[kind, rows]

    def decode(
        self,
        tokens: Sequence[int] | None,
        positions: Sequence[int],
        tables: Sequence[Sequence[int]],
        outputs: Sequence[Output],
    ) -> Pending:
        """Start one token of several sequences.

        Without `tokens`, it continues the sequences of the step that was started last. That left
        its "next" and their tables on the device, so it need not have been read yet.
        """
        rows = bucket(len(positions))
        program = self.program("decode", rows)
        feeds: dict[str, Any] = {"positions": _padded(positions, rows, PADDING)}
        if tokens is None:
            feeds["tokens"] = plan_of(program).outputs["next"]
        else:
            feeds["tokens"] = _padded(tokens, rows)
            feeds["pages"] = np.zeros((rows, self.table_pages), np.int32)
            for row, table in zip(feeds["pages"], tables, strict=False):
                row[: len(table)] = table
        return self._start(program, feeds, outputs)

    def extend(
        self,
        kind: Kind,
        tokens: Sequence[int],
        first: int,
        table: Sequence[int],
        outputs: Sequence[Output],
    ) -> Pending:
        """Start a run of one sequence, from the position `first`."""
        if len(tokens) == 1:
            return self.decode(tokens, [first], [table], outputs)
        rows = bucket(len(tokens))
        feeds = {
            "tokens": _padded(tokens, rows),
            "positions": _padded(range(first, first + len(tokens)), rows, PADDING),
            "pages": _padded(table, self.table_pages),
        }
        if kind == "prompt":
            feeds["last"] = _padded([len(tokens) - 1], 1)
        return self._start(self.program(kind, rows), feeds, outputs)

    def _start(self, program: Program, feeds: dict[str, Any], outputs: Sequence[Output]) -> Pending:
        worker = executor_of(self.device).worker
        wait = worker.call(plan_of(program).start, feeds, outputs)
        return lambda: worker.call(wait).outputs


def _padded(values: Sequence[int], length: int, filler: int = 0) -> NDArray[np.int32]:
    array = np.full(length, filler, np.int32)
    array[: len(values)] = values
    return array
