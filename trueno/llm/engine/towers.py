"""Runs a model's tower, a little at a time, so that the engine's steps go on in between."""

from collections import OrderedDict
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trueno.backends.selection import DeviceChain
from trueno.core.errors import OutOfMemoryError
from trueno.graph.builder import ComputeGraph
from trueno.graph.cache import PADDING, PLACE_SIZE
from trueno.llm.engine.pictures import Rows
from trueno.llm.engine.plans import Planner
from trueno.llm.engine.requests import Chunk, WantedPicture
from trueno.llm.models.trace import Pictures
from trueno.llm.vision.pictures import Size
from trueno.llm.vision.projector import Pixels, PlacedPicture, Projector
from trueno.runtime.buffer import Buffer
from trueno.runtime.plan import Plan

#: The rows of recent pictures stay in the host's memory up to this size.
_KEPT_BYTES = 256 * 2**20
_KEPT_PLANS = 8
#: How long a round waits for a picture that is being decoded, in seconds.
_PATIENCE = 0.002

#: Each `next` does a part of the work.
_Work: TypeAlias = Generator[None, None, Rows]


class TowerRunner:
    """Its weights go to a device with the first picture: the first of the `chain` with room."""

    def __init__(self, projector: Projector, chain: DeviceChain) -> None:
        self.projector, self._chain, self._device = projector, chain, chain.first
        #: How many pictures the tower has computed.
        self.runs = 0
        self._weights: dict[str, Buffer] = {}
        self._planner = Planner([self._device])
        #: The least recently used first. Plans go by the grid of patches, and rows by the digest.
        self._plans: OrderedDict[Size, Plan] = OrderedDict()
        self._kept: OrderedDict[bytes, Rows] = OrderedDict()
        #: The picture under way, by its digest.
        self._current: tuple[bytes, _Work] | None = None

    def inputs(self, g: ComputeGraph, rows: int) -> Pictures:
        """Those of a step that has pictures."""
        return Pictures(
            is_picture=g.input("is picture", (rows, 1), "i32") > 0,
            rows=g.input("picture rows", (rows, self.projector.row_size)),
            places=g.input("places", rows * PLACE_SIZE, "i32"),
            both_ways=self.projector.both_ways,
        )

    def feeds(self, chunks: Sequence[Chunk], tokens: NDArray[np.int32]) -> dict[str, Any]:
        """For the `inputs`, and in place of the step's `tokens`."""
        is_picture = np.zeros((len(tokens), 1), np.int32)
        rows = np.zeros((len(tokens), self.projector.row_size), np.float32)
        places = np.full((len(tokens), PLACE_SIZE), PADDING, np.int32)
        for chunk in chunks:
            pictures = chunk.request.pictures
            places[chunk.row : chunk.row_of(chunk.end)] = pictures.places(chunk.position, chunk.end)
            for distances, own in pictures.rows_between(chunk.position, chunk.end):
                is_picture[chunk.row + distances], rows[chunk.row + distances] = 1, own
        tokens = np.where(is_picture[:, 0], np.int32(self.projector.padding_token), tokens)
        return {
            "tokens": tokens,
            "is picture": is_picture,
            "picture rows": rows,
            "places": places.ravel(),
        }

    def advance(self, wanted: Sequence[WantedPicture]) -> None:
        """Hand out the rows that are ready, and do a part of the work for the others."""
        waiting = [each for each in wanted if not self._hand_out(each)]
        digests = [each.placed.picture.digest for each in waiting]
        if self._current is None or self._current[0] not in digests:
            self._current = (digests[0], self._compute(waiting[0].placed)) if waiting else None
        if self._current is None:
            return
        digest, work = self._current
        try:
            next(work)
        except StopIteration as end:
            self._current, self.runs = None, self.runs + 1
            self._keep(digest, end.value)
            for each in waiting:
                self._hand_out(each)
        except Exception as error:
            self._current = None
            for request, placed in waiting:
                if placed.picture.digest == digest:
                    request.fail(error)

    def _hand_out(self, wanted: WantedPicture) -> bool:
        digest = wanted.placed.picture.digest
        if digest in self._kept:
            self._kept.move_to_end(digest)
            wanted.request.pictures.rows[wanted.placed] = self._kept[digest]
        return digest in self._kept

    def _keep(self, digest: bytes, rows: Rows) -> None:
        while self._kept and sum(x.nbytes for x in (rows, *self._kept.values())) > _KEPT_BYTES:
            self._kept.popitem(last=False)
        self._kept[digest] = rows

    def _compute(self, placed: PlacedPicture) -> _Work:
        decoder = ThreadPoolExecutor(1, "trueno-picture")
        crops = decoder.submit(self.projector.crops, placed.picture, placed.fit)
        decoder.shutdown(wait=False)
        while True:
            try:
                yield from self._load()
                while not wait([crops], _PATIENCE).done:
                    yield
                parts = []
                for crop in crops.result():
                    parts.append((yield from self._run(crop)))
                return np.concatenate(parts)
            except OutOfMemoryError as error:
                cause = str(error)
            self._weights, self._plans = {}, OrderedDict()
            devices = self._chain.devices()
            if self._device is devices[-1]:
                raise OutOfMemoryError(
                    f"the tower has no room for a picture of {len(placed.positions)} tokens: "
                    f"{cause}; load the model with fewer image_tokens, or add a device"
                )
            self._device = devices[devices.index(self._device) + 1]
            self._planner = Planner([self._device])

    def _load(self) -> Generator[None, None, None]:
        file = self.projector.file
        for key, weight in self.projector.weights.items():
            if key not in self._weights:
                values = weight.extract(file.tensors[weight.name])
                self._weights[key] = self._device.upload(values)
                file.release(weight.name)
                if weight.packed:
                    yield

    def _run(self, crop: Pixels) -> _Work:
        plan = self._plan_of(self.projector.grid_of(crop))
        feeds, last = {"patches": self.projector.patches(crop)}, len(plan.recordings) - 1

        def run(part: int) -> dict[str, Any]:
            names = ["rows"] if part == last else []
            return plan.start(feeds if part == 0 else {}, names, part=part)().outputs

        for part in range(last):
            plan.executor.worker.call(run, part)
            yield
        return np.array(plan.executor.worker.call(run, last)["rows"])

    def _plan_of(self, grid: Size) -> Plan:
        if grid not in self._plans:
            if len(self._plans) == _KEPT_PLANS:
                self._plans.popitem(last=False)
            g, products = self.projector.graph(self._weights, grid)
            layers = self.projector.settings.count_or_zero("block_count")
            self._plans[grid] = self._planner.plan_on_first(g, products, fewest_submits=layers)
        self._plans.move_to_end(grid)
        return self._plans[grid]
