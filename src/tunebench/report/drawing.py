"""Lays out charts as shapes in pixels, which a template turns into SVG.

Measured per chart: this 1 ms; pygal 17 ms and 4x the bytes; matplotlib 180 ms and no tooltips.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

WIDTH, HEIGHT = 560, 300
TOP, BELOW = 12, 44
BAND, HEADED_BAND = 22, 36
"""The height of one row of a chart with rows, and of one with its name above it."""
LONGEST_NAME = 34
LETTER = 6.3
"""The mean width of a letter or digit."""
LOG_TICKS: dict[float, tuple[float, ...]] = {
    12: (1, 1.5, 2, 3, 5, 7),
    500: (1, 2, 5),
    math.inf: (1,),
}
"""The ticks in each decade, by the most that the axis's ends may differ as a ratio."""

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    @classmethod
    def linear(cls, title: str, values: Collection[float], unit: str = "") -> "Axis":
        """From zero, or through it."""
        low, high = min(0, *values), max(0, *values)
        rough = (high - low or 1) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
        first = math.floor(low / step)
        steps = range(first, max(first + 1, math.ceil(high / step)) + 1)
        ticks = {n * step: _number(n * step) + unit for n in steps}
        return cls(title, min(ticks), max(ticks), ticks)

    @classmethod
    def log(cls, title: str, values: Collection[float]) -> "Axis":
        low, high = min(values), max(values)
        margin = max(1.6 if high < 3 * low else 1, (high / low) ** 0.08)
        low, high = low / margin, high * margin
        multiples = next(each for ratio, each in LOG_TICKS.items() if high < ratio * low)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        rounded = (n * 10.0**power for power in powers for n in multiples)
        return cls(title, low, high, {t: _number(t) for t in rounded if low <= t <= high}, True)

    @classmethod
    def slots(cls, title: str, names: Sequence[str], every: int = 1) -> "Axis":
        """A place for each name, at 0, 1, 2 and so on."""
        ticks = {float(i): name for i, name in enumerate(names) if i % every == 0}
        return cls(title, -0.5, len(names) - 0.5, ticks)

    def share(self, value: float) -> float:
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


@dataclass(frozen=True)
class Shape:
    path: str
    style: str
    tip: str = ""


@dataclass(frozen=True)
class Dot:
    x: int
    y: int
    radius: int
    style: str
    tip: str


@dataclass(frozen=True)
class Label:
    x: int
    y: int
    text: str
    style: str


@dataclass
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    left: int = 68
    right: int = WIDTH - 16
    height: int = HEIGHT
    width: int = WIDTH
    legend: dict[str, str] = field(default_factory=dict)
    """The style of each name."""
    shapes: list[Shape] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    @classmethod
    def of_rows(cls, title: str, caption: str, x: Axis, names: Sequence[str]) -> "Chart":
        """Row 0 is at the top, and there is room for a figure after each."""
        short = [n if len(n) <= LONGEST_NAME else "…" + n[1 - LONGEST_NAME :] for n in names]
        y = Axis("", len(names) - 0.5, -0.5, Axis.slots("", short).ticks)
        band = min(2 * BAND, max(BAND, (HEIGHT - TOP - BELOW) // len(names)))
        left = 16 + round(LETTER * max(map(len, short)))
        return cls(title, caption, x, y, left, WIDTH - 70, TOP + band * len(names) + BELOW)

    @classmethod
    def of_headed_rows(cls, title: str, caption: str, x: Axis, names: Sequence[str]) -> "Chart":
        """As `of_rows`, but each name stands above its row, where a long one fits whole."""
        y = Axis("", len(names) - 0.6, -0.8, {})
        height = TOP + HEADED_BAND * len(names) + BELOW
        chart = cls(title, caption, x, y, 12, WIDTH - 50, height)
        for row, name in enumerate(names):
            left, middle = chart._place((x.low, row))
            chart.labels.append(Label(left, middle - 11, name, "name"))
        return chart

    def __post_init__(self) -> None:
        bottom, grid = self.height - BELOW, []
        if self.y.title:  # It stands to the left of the ticks.
            longest = max(map(len, self.y.ticks.values()), default=0)
            self.left = max(self.left, 34 + round(LETTER * longest))
        for value, text in self.x.ticks.items():
            x, _ = self._place((value, self.y.low))
            grid.append(f"M{x} {TOP}V{bottom}")
            self.labels.append(Label(x, bottom + 16, text, "middle"))
        for value, text in self.y.ticks.items():
            _, y = self._place((self.x.low, value))
            if self.y.title:
                grid.append(f"M{self.left} {y}H{self.right}")
            self.labels.append(Label(self.left - 8, y + 4, text, "end"))
        self.shapes.append(Shape("".join(grid), "grid"))
        centre = (self.left + self.right) // 2
        self.labels.append(Label(centre, bottom + 36, self.x.title, "middle"))

    def _place(self, point: Point) -> tuple[int, int]:
        bottom = self.height - BELOW
        x = self.left + (self.right - self.left) * self.x.share(point[0])
        return round(x), round(bottom - (bottom - TOP) * self.y.share(point[1]))

    def line(self, points: Sequence[Point], style: str, tip: str = "") -> None:
        path = "L".join(f"{x} {y}" for x, y in map(self._place, points))
        self.shapes.append(Shape(f"M{path}", f"line {style}", tip))

    def dot(self, point: Point, style: str, tip: str = "", radius: int = 4) -> None:
        self.dots.append(Dot(*self._place(point), radius, style, tip))

    def cloud(self, points: Sequence[Point], style: str, tip: str) -> None:
        """Many small dots, as one shape."""
        path = "".join(f"M{x} {y}h0" for x, y in map(self._place, points))
        self.shapes.append(Shape(path, f"cloud {style}", tip))

    def bar(self, row: int, start: float, end: float, style: str, tip: str) -> None:
        (left, y), (right, _) = self._place((start, row)), self._place((end, row))
        self.shapes.append(Shape(f"M{left} {y}H{max(right, left + 1)}", f"bar {style}", tip))

    def label(self, point: Point, text: str, above: bool = False) -> None:
        """To the right of the point, unless it is to go above it."""
        x, y = self._place(point)
        dx, dy, anchor = (0, -13, "middle") if above else (7, 4, "start")
        self.labels.append(Label(x + dx, y + dy, text, anchor))
