"""Draws a report's rates as an SVG: a row for each figure, and in it a bar for each engine."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from itertools import cycle

from trueno.bench.report import Figure, Report, rounded

_WIDTH, _MARGIN, _LABELS, _VALUES = 760, 20, 190, 70
_BAR, _ROW_GAP, _LINE = 13, 7, 18
_LEGEND_CHARACTERS = 108
# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#d55e00", "#999999")
_INK, _FAINT = "#1f2328", "#59636e"
#: From the top down. Sections that share a panel share a scale.
_PANELS = {
    "decode": "decoding",
    "context": "decoding",
    "sequences": "decoding",
    "prompt": "prompts",
    "bandwidth": "reading",
    "gemv": "reading",
}


def draw(report: Report) -> str:
    """The other sections are drawn only by a report that has none of `_PANELS`."""
    shown = [f for section in _PANELS for f in report.figures if f.section == section]
    shown = shown or report.figures
    panels: dict[str, list[Figure]] = defaultdict(list)
    for figure in shown:
        kind = _PANELS.get(figure.section, figure.section)
        panels[f"{figure.subject}: {kind}, {figure.unit}"].append(figure)
    engines = Report([], shown).engines
    canvas = _Canvas(dict(zip((engine.name for engine in engines), cycle(_COLOURS))))
    parts = [part for engine in engines for part in canvas.legend(*engine)]
    parts += [part for title, figures in panels.items() for part in canvas.panel(title, figures)]
    size = f'width="{_WIDTH}" height="{canvas.y + _MARGIN}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {_WIDTH} {canvas.y + _MARGIN}" role="img" '
            'font-family="Helvetica, Arial, sans-serif" font-size="12">',
            "<title>trueno benchmarks</title>",
            # Its own background keeps it readable on a dark page.
            f'<rect {size} rx="6" fill="#ffffff"/>',
            *parts,
            "</svg>\n",
        ]
    )


class _Canvas:
    """Lays things out from the top down."""

    def __init__(self, colours: dict[str, str]) -> None:
        self._colours = colours
        self.y = _MARGIN

    def legend(self, engine: str, measured_on: str) -> Iterator[str]:
        yield self._bar(_MARGIN, _BAR, engine)
        for line in textwrap.wrap(f"{engine}: {measured_on}", _LEGEND_CHARACTERS):
            yield _text(_MARGIN + _BAR + 7, self.y, line, _FAINT)
            self.y += _LINE

    def panel(self, title: str, figures: list[Figure]) -> Iterator[str]:
        self.y += _LINE
        yield _text(_MARGIN, self.y, title, style=' font-size="14" font-weight="bold"')
        self.y += _LINE + _ROW_GAP
        rows = defaultdict(list)
        for figure in figures:
            rows[figure.name].append(figure)
        longest = max(figure.value for figure in figures)
        room = _WIDTH - _LABELS - _VALUES - _MARGIN
        for name, bars in rows.items():
            middle = self.y + (len(bars) - 1) * (_BAR + 1) // 2
            yield _text(_LABELS - 10, middle, name, style=' text-anchor="end"')
            for figure in bars:
                length = max(1, round(room * figure.value / longest)) if longest > 0 else 1
                yield self._bar(_LABELS, length, figure.engine)
                yield _text(_LABELS + length + 6, self.y, rounded(figure.value), _FAINT)
                self.y += _BAR + 1
            self.y += _ROW_GAP

    def _bar(self, x: int, length: int, engine: str) -> str:
        place = f'x="{x}" y="{self.y}" width="{length}" height="{_BAR}"'
        return f'<rect {place} rx="2" fill="{self._colours[engine]}"/>'


def _text(x: int, top: int, text: str, colour: str = _INK, style: str = "") -> str:
    return f'<text x="{x}" y="{top + _BAR - 2}" fill="{colour}"{style}>{escape(text)}</text>'
