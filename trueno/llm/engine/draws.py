"""A step's operands of the `sample` op, and what comes back from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.core.numbers import ceil_div
from trueno.graph.builder import ComputeGraph
from trueno.graph.handle import NodeId
from trueno.graph.ops.sampling import (
    DRAWN,
    EDIT,
    NOT_FINITE,
    NOTHING_ALLOWED,
    SETTINGS,
    Sample,
    words_in,
)
from trueno.llm.engine.requests import Pick, Run
from trueno.llm.engine.sampling import most_edits
from trueno.llm.engine.scheduler import Step

_PROBLEMS = {
    NOT_FINITE: "the logits are not finite: the model's weights are damaged, or a value overflowed",
    NOTHING_ALLOWED: "no token can come next: the grammar and logit_bias rule out all of them",
}
_IDLE = bytes(SETTINGS.itemsize)


def add_draws(g: ComputeGraph, logits: NodeId, tokens: NodeId, context: int) -> None:
    """Give a graph the inputs and outputs that the rest of this module is about."""
    rows, columns = logits.shape
    settings = g.input("settings", (rows, words_in(SETTINGS)), "i32")
    edits = g.input("edits", (rows * most_edits(columns, context), words_in(EDIT)), "i32")
    masks = g.input("masks", (rows, ceil_div(columns, 32)), "i32")
    results = Sample()(logits, settings, edits, masks, tokens)
    for name, result in zip(("picks", "ranked", "logprobs"), results, strict=True):
        g.output(name, result)


def sampling_feeds(step: Step, width: int, vocab_size: int) -> dict[str, NDArray[np.int32]]:
    """`edits` and `masks` hold only the rows that are used, and are left out if there are none."""
    settings: list[bytes] = []
    edits: list[bytes] = []
    masks: list[NDArray[np.uint32]] = []
    first_edit = 0
    for run in step.runs:
        request, sampler = run.request, run.request.sampler
        if not (run.picks and sampler):
            settings.append(_IDLE)
            continue
        mask = -1
        if request.mask is not None:
            mask = len(masks)
            masks.append(request.mask[: ceil_div(vocab_size, 32)])
        to_row = run.row - run.position
        for position in range(run.end - run.picks, run.end):
            uncounted = range(len(request.tokens) + to_row, position + 1 + to_row)
            forced = request.forced(position)
            settings.append(sampler.settings(position, first_edit, uncounted, mask, forced))
        if count := len(sampler.edits):
            edits.append(sampler.edits.tobytes())
            first_edit += count
    settings += [_IDLE] * (width - len(settings))
    feeds = {"settings": _words(settings, SETTINGS)}
    if edits:
        feeds["edits"] = _words(edits, EDIT)
    if masks:
        feeds["masks"] = np.stack(masks).view(np.int32)
    return feeds


def _words(rows: list[bytes], row: np.dtype[Any]) -> NDArray[np.int32]:
    return np.frombuffer(bytearray().join(rows), np.int32).reshape(-1, words_in(row))


def wanted_outputs(step: Step) -> list[str]:
    samplers = [run.request.sampler for run in step.runs if run.picks]
    names = ["picks"]
    if any(sampler and sampler.sampling.logprobs is not None for sampler in samplers):
        names += ["ranked", "logprobs"]
    return names + ["logits"] * any(run.request.sampler is None for run in step.runs)


class Draws:
    """The `Outcome` of a step."""

    def __init__(self, outputs: Mapping[str, NDArray[Any]]) -> None:
        self._outputs = outputs
        self._tokens, self._statuses = outputs["picks"].tolist()

    def pick(self, run: Run, index: int) -> Pick:
        row, sampler = run.pick_row + index, run.request.sampler
        if self._statuses[row] != DRAWN:
            raise InvalidValueError(_PROBLEMS[self._statuses[row]])
        if sampler is None or (count := sampler.sampling.logprobs) is None:
            return Pick(self._tokens[row], None, {})
        own, *others = self._outputs["logprobs"][row, : 1 + count].tolist()
        likeliest = self._outputs["ranked"][row, 1 : 1 + count].tolist()
        return Pick(self._tokens[row], own, dict(zip(likeliest, others, strict=True)))

    def logits(self, run: Run) -> NDArray[np.float32]:
        return self._outputs["logits"][run.row : run.row + len(run.tokens)]
