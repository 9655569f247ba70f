"""Gantt charts of a schedule, for the terminal and as SVG."""

import math
from collections.abc import Iterator
from itertools import count, takewhile
from xml.etree import ElementTree

import numpy as np

from rtaffinity.chains.graph import Graph, Schedule
from rtaffinity.text import printable

_MAX_LABEL = 24
_LEAST_COLUMNS = 20

_PLOT_PX, _ROW_PX, _BAR_PX, _MARGIN_PX, _TOP_PX = 960, 32, 24, 16, 48
_FONT_PX, _LETTER_PX = 12, 7.3
_FILLS = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fbb4ae", "#ffed8a")


def figure(time: float) -> str:
    """Six significant digits, with no exponent."""
    return np.format_float_positional(time, 6, fractional=False, trim="-") if time < 1e6 else f"{time:.0f}"


def _shortened(name: str, letters: int) -> str:
    """Cut in the middle, since names often differ only in a number at the end."""
    name, head = printable(name), letters // 2
    return name if len(name) <= letters else f"{name[:head]}~{name[len(name) + head + 1 - letters :]}"


def _rows(graph: Graph, schedule: Schedule) -> list[list[int]]:
    rows: list[list[int]] = [[] for _ in graph.processors]
    for task in schedule.in_order():
        rows[schedule.processor[task]].append(task)
    return rows


def text_chart(graph: Graph, schedule: Schedule, columns: int) -> Iterator[str]:
    """A line for each processor. A task is `[name==]`, or `#` where that does not fit; `.` is idle time."""
    labels = [_shortened(name, _MAX_LABEL) for name in graph.processors]
    indent = max(map(len, labels)) + 2
    width = max(columns - indent, _LEAST_COLUMNS)
    span = schedule.makespan or 1.0
    for label, row in zip(labels, _rows(graph, schedule), strict=True):
        cells = ["."] * width
        for task in row:
            left, right = (round(time[task] / span * width) for time in (schedule.start, schedule.end))
            room, name = right - left - 2, printable(graph.tasks[task])
            name = _shortened(name, room) if room >= min(len(name), 4) else ""
            cells[left:right] = f"[{name:=<{room}}]" if room >= 0 else "#" * (right - left)
        yield label.ljust(indent) + "".join(cells)
    yield " " * indent + "0" + figure(schedule.makespan).rjust(width - 1)


def svg_chart(graph: Graph, schedule: Schedule, bound: float) -> bytes:
    """A bar's tooltip gives its task's whole name and its times."""
    labels = [_shortened(name, _MAX_LABEL) for name in graph.processors]
    left = 2 * _MARGIN_PX + _LETTER_PX * max(map(len, labels))
    bottom = _TOP_PX + _ROW_PX * len(labels)
    width, height = round(left + _PLOT_PX + 2 * _MARGIN_PX), bottom + _ROW_PX
    span = schedule.makespan or 1.0
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"width": str(width), "height": str(height)}
    svg.attrib |= {"font-family": "monospace", "font-size": str(_FONT_PX)}

    def add(tag: str, text: str | None = None, **values: str | float) -> ElementTree.Element:
        element = ElementTree.SubElement(svg, tag)
        for key, value in values.items():
            element.set(key.replace("_", "-"), value if isinstance(value, str) else f"{value:.2f}")
        element.text = text
        return element

    def x_of(time: float) -> float:
        return left + time / span * _PLOT_PX

    add("rect", width=width, height=height, fill="white")
    heading = f"makespan {figure(schedule.makespan)}, lower bound {figure(bound)} (dashed)"
    add("text", heading, x=left, y=_TOP_PX / 2, font_weight="bold")
    for tick in _ticks(span):
        add("line", x1=x_of(tick), x2=x_of(tick), y1=_TOP_PX, y2=bottom, stroke="#ddd")
        add("text", f"{tick:g}", x=x_of(tick), y=bottom + _MARGIN_PX, text_anchor="middle")
    add(
        "line", x1=x_of(bound), x2=x_of(bound), y1=_TOP_PX - 8, y2=bottom, stroke="#c00", stroke_dasharray="4"
    )
    for number, (label, row) in enumerate(zip(labels, _rows(graph, schedule), strict=True)):
        top = _TOP_PX + number * _ROW_PX + (_ROW_PX - _BAR_PX) / 2
        baseline = top + _BAR_PX / 2 + _FONT_PX / 3
        add("text", label, x=left - _MARGIN_PX, y=baseline, text_anchor="end")
        for turn, task in enumerate(row):
            name, start, end = printable(graph.tasks[task]), schedule.start[task], schedule.end[task]
            x, length = x_of(start), max(x_of(end) - x_of(start), 0.5)
            fill = _FILLS[(turn + 2 * number) % len(_FILLS)]
            bar = add(
                "rect", x=x, y=top, width=length, height=_BAR_PX, fill=fill, stroke="#555", stroke_width=0.5
            )
            ElementTree.SubElement(bar, "title").text = f"{name}: {figure(start)} to {figure(end)}"
            if (letters := int((length - 4) / _LETTER_PX)) >= min(len(name), 4):
                shown = _shortened(name, letters)
                add("text", shown, x=x + length / 2, y=baseline, text_anchor="middle", pointer_events="none")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg) + b"\n"


def _ticks(span: float) -> Iterator[float]:
    """Up to eleven round numbers from 0."""
    decade = max(10.0 ** math.floor(math.log10(span) - 1), 1e-300)
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * 10 >= span)
    return takewhile(lambda tick: tick <= span, (step * at for at in count()))
