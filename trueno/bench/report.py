"""The figures of a run, as a table and as JSON."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple, Self

from trueno.check.environment import describe_device, describe_host
from trueno.core.errors import TruenoError
from trueno.core.tables import aligned
from trueno.runtime.device import Device

_FORMAT_VERSION = 1


class Engine(NamedTuple):
    """What did the work, and the hardware under it."""

    name: str
    measured_on: str

    @classmethod
    def of(cls, device: Device) -> Self:
        info = device.info
        caveat = " (not a GPU)" if info.is_software else ""
        return cls(f"trueno {info.backend}", f"{info.name}, {info.driver}{caveat}")

    def figure(self, section: str, subject: str, name: str, value: float, unit: str) -> "Figure":
        return Figure(section, subject, name, self.name, self.measured_on, value, unit)


@dataclass(frozen=True)
class Figure:
    section: str
    #: The model, or the sizes.
    subject: str
    name: str
    engine: str
    measured_on: str
    value: float
    unit: str
    #: `value` over that of what `ratio_to` names.
    ratio: float | None = None
    ratio_to: str | None = None

    def against(self, baseline: float, name: str) -> Self:
        return replace(self, ratio=self.value / baseline, ratio_to=name)

    @property
    def cell(self) -> str:
        comparison = "" if self.ratio is None else f" ({self.ratio:.2f}x {self.ratio_to})"
        return rounded(self.value) + comparison

    def __str__(self) -> str:
        return f"{self.engine}: {self.subject}: {self.name}, {self.unit}: {self.cell}"


class Skipped(NamedTuple):
    what: str
    why: str

    def __str__(self) -> str:
        return f"not measured: {self.what}: {self.why}"


def or_skipped(what: str, figures: Iterable[Figure]) -> Iterator[Figure | Skipped]:
    """A model that does not fit one device must not cost the rest of the run."""
    try:
        yield from figures
    except TruenoError as error:
        yield Skipped(what, str(error))


def rounded(value: float) -> str:
    """Three significant digits, and all digits before the point."""
    if float(value).is_integer():
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


@dataclass
class Report:
    devices: list[dict[str, str]]
    figures: list[Figure] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def on(cls, devices: Iterable[Device]) -> Self:
        return cls([describe_device(device) for device in devices])

    def add(self, result: Figure | Skipped) -> None:
        if isinstance(result, Figure):
            self.figures.append(result)
        else:
            self.skipped.append(result)

    @property
    def engines(self) -> list[Engine]:
        return list(dict.fromkeys(Engine(f.engine, f.measured_on) for f in self.figures))

    def table(self) -> str:
        """A block for each subject, with a column for each engine that ran it."""
        subjects = defaultdict(list)
        for figure in self.figures:
            subjects[figure.subject].append(figure)
        blocks = ["\n".join(f"{name}: {measured_on}" for name, measured_on in self.engines)]
        for subject, figures in subjects.items():
            engines = list(dict.fromkeys(figure.engine for figure in figures))
            cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
            for figure in figures:
                cells[figure.name, figure.unit][figure.engine] = figure.cell
            rows = [
                (f"  {name}", unit, *(row.get(engine, "-") for engine in engines))
                for (name, unit), row in cells.items()
            ]
            blocks.append(aligned([(subject, "", *engines), *rows], text_columns=2))
        blocks.append("\n".join(map(str, self.skipped)))
        return "\n\n".join(filter(None, blocks))

    def json(self) -> str:
        record = {
            "format": _FORMAT_VERSION,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "host": describe_host(),
            "devices": self.devices,
            "figures": [asdict(figure) for figure in self.figures],
            "skipped": [skipped._asdict() for skipped in self.skipped],
        }
        return json.dumps(record, indent=1) + "\n"
