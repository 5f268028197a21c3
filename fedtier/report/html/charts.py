"""Charts as inline SVG. Everything is placed in percent, so a chart fills any width while its text keeps its size."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from fedtier.report.html.markup import Content, tag
from fedtier.report.units import number

COLOURS = [f"var(--c{index})" for index in range(10)]
GREY = "var(--muted)"
MOST_POINTS = 200  # of one line
MOST_DOTS = 40  # a line of more points shows them only under the pointer
LARGEST = 1e300  # a node can report any number, and beyond this an axis would overflow
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    show: Callable[[float], str] = number
    zero: bool = False  # it reaches to 0, wherever the values lie
    whole: bool = False  # its ticks are whole numbers


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float | None]]  # those that are not finite are left out
    colour: str | None = None  # None: the next of COLOURS
    dashed: bool = False


@dataclass(frozen=True)
class Level:
    """A dashed line across the chart."""

    name: str
    value: float | None
    colour: str = GREY


@dataclass(frozen=True)
class Ribbon:
    name: str
    spans: Sequence[tuple[float, float, float]]  # (x, low, high)
    colour: str


@dataclass(frozen=True)
class Stack:
    """One layer of every column."""

    name: str
    heights: Sequence[float]
    colour: str


@dataclass(frozen=True)
class Bar:
    name: str
    share: float  # of the full length
    text: str
    mark: float | None = None  # a share to compare with
    colour: str = COLOURS[0]


@dataclass(frozen=True)
class _Scale:
    axis: Axis
    low: float
    high: float
    ticks: list[float]

    def at(self, value: float) -> float:
        """In percent of the way from `low` to `high`."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def _scale(axis: Axis, values: Iterable[float], *, rounded: bool) -> _Scale:
    """With ticks at 1, 2 or 5 times a power of ten. If `rounded`, it also ends on them."""
    found = [*values, *[0.0] * axis.zero] or [0.0]
    low, high = min(found), max(found)
    if high - low <= 1e-6 * abs(high):
        room = 1 if axis.whole or not high else abs(high) / 10
        low, high = low - room * bool(low), high + room
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(power * m for m in (1, 2, 5, 10) if 5.001 * power * m >= high - low), axis.whole)
    if rounded:
        low, high = step * math.floor(low / step + 1e-9), step * math.ceil(high / step - 1e-9)
    ticks = [step * i for i in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return _Scale(axis, low, high, ticks)


def _finite(points: Sequence[tuple[float, float | None]]) -> list[Point]:
    """At most MOST_POINTS of them, evenly spaced, with the first and the last."""
    found = [(x, y if abs(y) > 1 / LARGEST else 0.0) for x, y in points if y is not None and abs(y) < LARGEST]
    count = min(len(found), MOST_POINTS)
    return [found[round(i * (len(found) - 1) / max(1, count - 1))] for i in range(count)]


def _outline(x: _Scale, y: _Scale, points: Iterable[Point]) -> str:
    return " ".join(f"{x.at(across):g},{100 - y.at(up):g}" for across, up in points)


def legend(entries: Iterable[tuple[str, str, str]]) -> Markup:
    """Each entry is (name, colour, shape), and a shape is line, dash, box, tint or tick."""
    items = (tag("li", tag("i", class_=shape, style=f"color:{colour}"), name) for name, colour, shape in entries)
    return tag("ul", *items, class_="legend")


def _chart(x: _Scale, y: _Scale, shapes: Sequence[Markup], dots: Sequence[Markup], key: Content) -> Markup:
    """`shapes` are stretched with the chart, and `dots` are not."""

    def label(scale: _Scale, tick: float) -> str:
        if len(set(map(scale.axis.show, scale.ticks))) < len(scale.ticks) and scale.axis.show(tick) == number(tick):
            return f"{tick:.9g}"  # four digits do not tell the ticks apart
        return scale.axis.show(tick).replace(".0%", "%")

    frame = []
    for tick in y.ticks:
        height = f"{100 - y.at(tick):g}%"
        frame.append(tag("line", x2="100%", y1=height, y2=height, class_="grid"))
        frame.append(tag("text", label(y, tick), x=-8, y=height, class_="y"))
    frame += [tag("text", label(x, tick), x=f"{x.at(tick):g}%", y="100%", dy=18, class_="x") for tick in x.ticks]
    frame.append(tag("text", x.axis.title, x="50%", y="100%", dy=36, class_="x"))
    stretched = tag("svg", *shapes, viewBox="0 0 100 100", preserveAspectRatio="none")
    plot = tag("svg", *frame, stretched, *dots, role="img", aria_label=f"{y.axis.title} by {x.axis.title}")
    margin = 12 + 7 * max(len(label(y, tick)) for tick in y.ticks)  # pixels
    return tag("figure", tag("div", plot, class_="plot", style=f"padding-left:{margin}px"), key)


def lines(
    series: Sequence[Series], x: Axis, y: Axis, levels: Sequence[Level] = (), ribbons: Sequence[Ribbon] = ()
) -> Markup:
    drawn = [(s, s.colour or c, _finite(s.points)) for s, c in zip(series, itertools.cycle(COLOURS))]
    flat = [(level, value) for level in levels for _, value in _finite([(0, level.value)])]
    areas = [
        (r, [(at, low) for at, low, _ in r.spans] + [(at, high) for at, _, high in r.spans][::-1]) for r in ribbons
    ]
    points = [point for _, _, part in drawn for point in part] + [point for _, part in areas for point in part]
    if not points:
        return tag("p", "Nothing to draw yet.", class_="empty")
    across = _scale(x, [at for at, _ in points], rounded=False)
    up = _scale(y, [value for _, value in (*points, *flat)], rounded=True)

    def line(part: Sequence[Point], colour: str, dashed: bool) -> Markup:
        return tag("polyline", points=_outline(across, up, part), stroke=colour, class_="dash" if dashed else "line")

    shapes = [tag("polygon", points=_outline(across, up, part), fill=ribbon.colour) for ribbon, part in areas]
    shapes += [line([(across.low, value), (across.high, value)], level.colour, True) for level, value in flat]
    shapes += [line(part, colour, one.dashed) for one, colour, part in drawn]
    dots = [
        tag(
            "circle",
            tag("title", f"{one.name}: {y.show(value)} ({x.title} {x.show(at)})"),
            cx=f"{across.at(at):g}%",
            cy=f"{100 - up.at(value):g}%",
            r=2.5,
            fill=colour,
            class_="quiet" if len(points) > MOST_DOTS and len(part) > 1 else None,
        )
        for one, colour, part in drawn
        if not one.dashed
        for at, value in part
    ]
    entries = [(one.name, colour, "dash" if one.dashed else "line") for one, colour, _ in drawn]
    entries += [(f"{level.name}, {y.show(value)}", level.colour, "dash") for level, value in flat]
    entries += [(ribbon.name, ribbon.colour, "tint") for ribbon in ribbons]
    return _chart(across, up, shapes, dots, legend(entries))


def columns(borders: Sequence[float], stacks: Sequence[Stack], x: Axis, y: Axis) -> Markup:
    """Column i stands between borders i and i + 1."""
    totals = [sum(heights) for heights in zip(*(stack.heights for stack in stacks), strict=True)]
    across, up = _scale(x, borders, rounded=False), _scale(y, [0, *totals], rounded=True)
    shapes = []
    for i, (left, right) in enumerate(itertools.pairwise(map(across.at, borders))):
        top, width = 0.0, right - left
        for stack in stacks:
            if height := stack.heights[i]:
                top += height
                place = {"x": f"{left + 0.08 * width:.2f}", "y": f"{100 - up.at(top):g}", "height": up.at(height)}
                hint = tag("title", f"{stack.name}: {y.show(height)}")
                shapes.append(tag("rect", hint, width=f"{0.84 * width:.2f}", fill=stack.colour, **place))
    return _chart(across, up, shapes, [], legend((s.name, s.colour, "box") for s in stacks if any(s.heights)))


def bars(rows: Iterable[Bar]) -> Markup:
    """One under another, each with its name and its text."""

    def length(share: float) -> str:
        return f"{min(1.0, max(0.0, share)):.1%}"

    def cells(bar: Bar) -> list[Markup]:
        fill = tag("i", style=f"width:{length(bar.share)};background:{bar.colour}")
        mark = None if bar.mark is None else tag("b", style=f"left:{length(bar.mark)}")
        return [tag("span", bar.name, title=bar.name), tag("span", fill, mark, class_="track"), tag("span", bar.text)]

    return tag("div", *(cell for bar in rows for cell in cells(bar)), class_="bars")
