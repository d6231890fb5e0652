"""`Programs`: finds or makes the stages that a network needs for each run."""

import logging
import warnings
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Any
from weakref import WeakValueDictionary

from trueno.onnx.stages import Feeds, Following, Run, Stage
from trueno.onnx.templates import Axis, Template
from trueno.onnx.trace import Build, Trace
from trueno.onnx.weights import Weights
from trueno.quant.host import Shape
from trueno.runtime.device import Device
from trueno.runtime.element_types import types_on
from trueno.runtime.plan import Plan

#: How many different runs keep their programs.
KEPT_RUNS = 16
_KEPT_TEMPLATES = 8
#: After so many walks with symbols have failed, a network is not walked with them again.
_MOST_FAILURES = 3

_log = logging.getLogger(__name__)


class Programs:
    """A network's, for one device. Only its worker uses them, so runs never overlap."""

    def __init__(self, device: Device, build: Build, float32: bool) -> None:
        """With `float32`, float64 is computed in float32. Otherwise the first time is a warning."""
        self._types, self._warns = types_on(device), not float32
        if float32:
            self._types -= {"f64"}
        self._weights, self._build = Weights(device), build
        self._firsts: Following = WeakValueDictionary()
        #: The only strong references to stages: those of the latest runs, by the last of each.
        self._recent: OrderedDict[Stage, list[Stage]] = OrderedDict()
        self._templates: deque[Template] = deque(maxlen=_KEPT_TEMPLATES)
        self._first_shapes: dict[str, Shape] = {}
        self._varying: set[Axis] = set()
        self._failures = 0
        #: How often the model has been walked.
        self.walks = 0

    def run(self, feeds: Feeds, on_device: Collection[int]) -> list[Any]:
        """The outputs at the positions `on_device` are buffers."""
        run = Run(self._weights.device, self._firsts, feeds, on_device)
        if not (run.replay() or self._finish_by_template(run)):
            self.walks += 1
            trace = Trace(run, self._weights, self._types)
            trace.cut(self._build(trace), is_last=True)
            self._warn_of(trace.narrowed)
        last, outputs = run.done[-1]
        self._recent[last] = [stage for stage, _ in run.done]
        self._recent.move_to_end(last)
        if len(self._recent) > KEPT_RUNS:
            self._recent.popitem(last=False)
        return outputs

    @property
    def latest(self) -> list[Plan]:
        """The programs of the last run."""
        return [stage.plan for stage in next(reversed(self._recent.values()), []) if stage.plan]

    def _finish_by_template(self, run: Run) -> bool:
        if any(template.finish(run) for template in self._templates):
            return True
        free = self._varying_axes(run.feeds)
        if not free or self._failures == _MOST_FAILURES or any(x.plan for x, _ in run.done):
            return False
        self.walks += 1
        try:
            template = Template(run, self._weights, self._types, self._build, free)
        except Exception:
            # Not all code takes symbols. If the fault is the model's, the plain walk meets it too.
            _log.debug("the network cannot be walked with symbols for its sizes", exc_info=True)
            self._failures += bool(self._recent)
            return False
        self._templates.appendleft(template)
        self._warn_of(template.narrowed)
        return template.finish(run)

    def _varying_axes(self, feeds: Feeds) -> list[Axis]:
        """Only a size that has been seen to change becomes a symbol, since what follows from the
        others can be computed once, on the host."""
        for name, x in feeds.items():
            sizes = zip(self._first_shapes.setdefault(name, x.shape), x.shape, strict=False)
            self._varying.update((name, axis) for axis, (a, b) in enumerate(sizes) if a != b)
        return sorted((name, axis) for name, axis in self._varying if axis < len(feeds[name].shape))

    def _warn_of(self, narrowed: list[str]) -> None:
        if narrowed and self._warns:
            self._warns = False
            warnings.warn(
                f"{self._weights.device.info.name} has no float64 for {narrowed[0]}, so it is "
                "computed in float32; load it with float32=True to ask for that",
                RuntimeWarning,
                stacklevel=1,
            )
