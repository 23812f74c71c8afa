"""Draws a diagram as SVG. Each band has its stages listed on the left."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby, pairwise
from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sdpa_graph.escaping import printable
from sdpa_graph.explain.diagram import Box, Caption, Diagram, Ink, Line, Role, Word
from sdpa_graph.explain.layout import lay_out

# The font is monospaced, so that a text's width is known without measuring it.
_FONT = "DejaVu Sans Mono, Menlo, Consolas, monospace"
_TITLE_SIZE, _WORD_SIZE, _DETAIL_SIZE = 12.5, 11.0, 10.5
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.605, 15.0
_LONGEST_LINE = 64
_PADDING, _MARGIN, _ROW_GAP = 8.0, 16.0, 38.0

_INK, _MUTED_INK = "#1f2933", "#52606d"
_BAND_FILL, _BAND_EDGE = "#f3f5f9", "#b8c2d3"
# (fill, outline, corner radius)
_STYLES = {
    Role.INPUT: ("#e3f4e6", "#3f9154", 14),
    Role.OUTPUT: ("#ffedd5", "#d9822b", 14),
    Role.CARRIED: ("#ece7f8", "#7c62b8", 14),
    Role.HEAVY: ("#d9e7ff", "#2f66c4", 3),
    Role.LIGHT: ("#ffffff", "#7b8794", 3),
    Role.HOOK: ("#ffffff", "#7b8794", 3),
    Role.SKELETON: ("#d9e7ff", "#2f66c4", 3),
}
_INKS: dict[Ink, dict[str, str]] = {
    Ink.PLAIN: {"fill": _INK},
    Ink.MUTED: {"fill": _MUTED_INK},
    Ink.TENSOR: {"fill": "#1b7a36", "font-weight": "bold"},
    Ink.SCALE: {"fill": "#6d3fc0"},
    Ink.RESULT: {"fill": "#b35900", "font-weight": "bold"},
    Ink.FOLDED: {"fill": _INK},
    Ink.DROPPED: {"fill": "#8994a1", "text-decoration": "line-through"},
    Ink.REPEATED: {"fill": "#c0264b"},
}
_HIGHLIGHT = "#ffe17a"  # behind what is folded


def to_svg(diagram: Diagram) -> str:
    return _Canvas(diagram).draw()


def _shown(line: Line) -> str:
    if not isinstance(line, str):
        return printable("".join(word.text for word in line))
    line = printable(line)
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 1] + "…"


def _size(number: int, line: Line) -> float:
    if isinstance(line, str):
        return _DETAIL_SIZE if number else _TITLE_SIZE
    return _WORD_SIZE


def _text_width(text: str, size: float) -> float:
    cells = sum(1 + (east_asian_width(character) in "WF") for character in text)
    return cells * size * _CHARACTER_WIDTH


def _width(caption: Caption) -> float:
    widths = [_text_width(_shown(line).rstrip(), _size(n, line)) for n, line in enumerate(caption)]
    return max(widths) + 2.5 * _PADDING if widths else 0.0


def _height(caption: Caption) -> float:
    return len(caption) * _LINE_HEIGHT + 1.5 * _PADDING


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    texts = {
        name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    return SubElement(parent, tag, texts)


def _write(parent: Element, caption: Caption, x: float, top: float, anchor: str) -> None:
    for number, line in enumerate(caption):
        y = top + _PADDING / 2 + (number + 0.9) * _LINE_HEIGHT
        if not isinstance(line, str):
            _write_words(parent, line, x, y)
            continue
        look = {"fill": _MUTED_INK} if number else {"fill": _INK, "font_weight": "bold"}
        size = _size(number, line)
        text = _add(parent, "text", x=x, y=y, font_size=size, text_anchor=anchor, **look)
        text.text = _shown(line)


def _write_words(parent: Element, words: Sequence[Word], x: float, y: float) -> None:
    """Each run of one ink is placed by itself, so a narrower font leaves its highlight in place."""
    line = _add(parent, "g", **{"class": "line"}, font_size=_WORD_SIZE)
    for ink, run in groupby(words, lambda word: word.ink):
        text = _shown(tuple(run))
        width, unindented = (_text_width(each, _WORD_SIZE) for each in (text, text.lstrip()))
        if ink is Ink.FOLDED:
            extent = {"x": x - 2, "y": y - _WORD_SIZE + 1, "width": width + 4}
            _add(line, "rect", **extent, height=_WORD_SIZE + 2, rx=2, fill=_HIGHLIGHT)
        if text.strip():
            look = {"class": ink, **_INKS[ink]}
            _add(line, "text", x=x + width - unindented, y=y, **look).text = text.strip()
        x += width


def _draw_box(parent: Element, role: Role, caption: Caption, x: float, y: float) -> None:
    fill, stroke, radius = _STYLES[role]
    width, height = _width(caption), _height(caption)
    group = _add(parent, "g", **{"class": role})
    extent = {"x": x - width / 2, "y": y - height / 2, "width": width, "height": height}
    _add(group, "rect", **extent, rx=radius, fill=fill, stroke=stroke)
    if role in (Role.HOOK, Role.SKELETON):
        _write(group, caption, x - width / 2 + 1.25 * _PADDING, y - height / 2, "start")
    else:
        _write(group, caption, x, y - height / 2, "middle")


class _Canvas:
    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self._arrangement = lay_out(diagram, cache(lambda box: _width(box.caption)))
        centres = self._arrangement.centres
        stages_width = max(_width(stage) for stages in diagram.bands for stage in stages)
        leftmost = min((x - _width(box.caption) / 2 for box, x in centres.items()), default=0.0)
        self._x = {box: x - leftmost + stages_width + 3 * _MARGIN for box, x in centres.items()}
        rights = (x + _width(box.caption) / 2 + _MARGIN for box, x in self._x.items())
        legend_width = sum(_width((label,)) + _PADDING for label in diagram.legend.values())
        self._width = (
            max(*rights, legend_width, _width(diagram.title), _width(diagram.key)) + _MARGIN
        )
        self._row_span: dict[Box, tuple[float, float]] = {}  # the top and bottom of each box's row
        self._root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": _FONT})

    def draw(self) -> str:
        root, diagram = self._root, self._diagram
        _add(root, "title").text = _shown(diagram.title[0])
        _add(root, "rect", width="100%", height="100%", fill="white")
        _write(root, diagram.title, _MARGIN, _PADDING, "start")
        rows_of = defaultdict(list)
        for row in self._arrangement.rows:
            rows_of[row[0].band].append(row)
        top = _height(diagram.title) + _PADDING
        for band, stages in enumerate(diagram.bands):
            top = self._draw_band(stages, rows_of[band], top) + _MARGIN
        self._draw_arrows()
        for box, (row_top, row_bottom) in self._row_span.items():
            if box.role is not Role.BEND:
                _draw_box(root, box.role, box.caption, self._x[box], (row_top + row_bottom) / 2)
        width, height = f"{self._width:.0f}", f"{self._draw_legend(top) + _MARGIN:.0f}"
        root.attrib |= {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
        indent(root)
        return tostring(root, encoding="unicode") + "\n"

    def _draw_band(self, stages: list[Caption], rows: list[list[Box]], top: float) -> float:
        """Gives the rows their heights, and returns the band's bottom."""
        rows_height = sum(self._row_height(row) + _ROW_GAP for row in rows) - _ROW_GAP
        height = max(rows_height + 2 * _MARGIN, sum(map(_height, stages)) + _PADDING)
        y = top + (height - rows_height) / 2
        for row in rows:
            bottom = y + self._row_height(row)
            self._row_span |= dict.fromkeys(row, (y, bottom))
            y = bottom + _ROW_GAP

        band = _add(self._root, "g", **{"class": "band"})
        extent = {"x": _MARGIN, "y": top, "width": self._width - 2 * _MARGIN, "height": height}
        _add(band, "rect", **extent, rx=8, fill=_BAND_FILL, stroke=_BAND_EDGE)
        y = top + _PADDING / 2
        for stage in stages:
            _write(band, stage, _MARGIN + 1.5 * _PADDING, y, "start")
            y += _height(stage)
        return top + height

    @staticmethod
    def _row_height(row: Sequence[Box]) -> float:
        return max(_height(box.caption) for box in row)

    def _draw_arrows(self) -> None:
        tip = {"viewBox": "0 0 8 8", "refX": 7, "refY": 4, "markerWidth": 7, "markerHeight": 7}
        marker = _add(_add(self._root, "defs"), "marker", id="tip", orient="auto", **tip)
        _add(marker, "path", d="M0,0 L8,4 L0,8 z", fill=_MUTED_INK)
        arrows = _add(self._root, "g", fill="none", stroke=_MUTED_INK, marker_end="url(#tip)")
        routes = self._arrangement.routes
        starts, ends = self._anchors(routes), self._anchors([route[::-1] for route in routes])
        for route, start, end in zip(routes, starts, ends, strict=True):
            # Straight through the rows, and curved only between them, where there is no box.
            xs = [start, *(self._x[bend] for bend in route[1:-1]), end]
            steps = [f"M{start:.1f},{self._edge(route[0], +1):.1f}"]
            for (upper, x0), (lower, x1) in pairwise(zip(route, xs, strict=True)):
                y0, y1 = self._row_span[upper][1], self._row_span[lower][0] - _PADDING
                middle = (y0 + y1) / 2
                steps += [
                    f"V{y0:.1f} C{x0:.1f},{middle:.1f} {x1:.1f},{middle:.1f} {x1:.1f},{y1:.1f}"
                ]
            steps.append(f"V{self._edge(route[-1], -1):.1f}")
            crosses_bands = route[0].band != route[-1].band
            dashes = {"stroke_dasharray": "5 4"} if crosses_bands else {}
            _add(arrows, "path", d=" ".join(steps), **dashes)

    def _anchors(self, routes: Sequence[Sequence[Box]]) -> list[float]:
        """Where each route leaves its first box: side by side, in the order of where they go."""
        leaving = defaultdict(list)
        for number, route in enumerate(routes):
            leaving[route[0]].append(number)
        anchors = [0.0] * len(routes)
        for box, numbers in leaving.items():
            numbers.sort(key=lambda number: self._x[routes[number][1]])
            step = _width(box.caption) / (len(numbers) + 1)
            for place, number in enumerate(numbers):
                anchors[number] = self._x[box] + (place - (len(numbers) - 1) / 2) * step
        return anchors

    def _edge(self, box: Box, side: int) -> float:
        return (sum(self._row_span[box]) + side * _height(box.caption)) / 2

    def _draw_legend(self, top: float) -> float:
        left, height = _MARGIN, _height(("",))
        legend = _add(self._root, "g", **{"class": "legend"})
        for role, label in self._diagram.legend.items():
            _draw_box(legend, role, (label,), left + _width((label,)) / 2, top + height / 2)
            left += _width((label,)) + _PADDING
        _write(legend, self._diagram.key, _MARGIN, top + height, "start")
        return top + height + len(self._diagram.key) * _LINE_HEIGHT
