"""The geometry of one curve. Positions are percentages of the plot, so a chart fits any width without a script."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

from onsave.report.curves import Curve, Gap, Point

_MOST_WHISKERS = 48  # more would run together, and are drawn as a band
_MOST_STEP_LABELS = 7
_MARGIN = 0.03  # beside the first and the last step
_CAP = 0.55  # half the width of a whisker's end
_LARGEST = 1e300  # keeps differences finite


@dataclass(frozen=True)
class Strip:
    """The part of the plot that is nearest to one step, or to several in a row."""

    left: float
    width: float
    first: int
    last: int
    gap: Gap | None


class Chart:
    def __init__(self, curve: Curve, steps: list[int], *, small: bool = False) -> None:
        """`steps` are those of the whole run, so that all its charts share one axis."""
        self.curve = curve
        margin = (steps[-1] - steps[0]) * _MARGIN or 1
        self._left, self._right = steps[0] - margin, steps[-1] + margin
        ends = [end for point in curve.points.values() for end in _extent(point)]
        intervals = 3 if small else 5
        levels = _round_numbers(min(ends), max(ends), intervals)
        self._bottom, self._top = levels[0], levels[-1]
        self._is_dense = len(curve.slots) > (_MOST_WHISKERS // 3 if small else _MOST_WHISKERS)
        self.x_ticks = {self.x(step): label for step, label in _step_labels(_step_ticks(steps, intervals)).items()}
        self.y_ticks = {self.y(level): label for level, label in _level_labels(levels).items()}
        # The line breaks at each gap: joining its ends would invent scores.
        scored = groupby(curve.slots, key=curve.points.__contains__)
        self._stretches = [[curve.points[step] for step in stretch] for is_scored, stretch in scored if is_scored]

    def x(self, step: float) -> float:
        return round(100 * (step - self._left) / (self._right - self._left), 2)

    def y(self, value: float) -> float:
        return round(100 * (self._top - _bounded(value)) / (self._top - self._bottom), 2)

    @property
    def line(self) -> str:
        return "".join("M" + " ".join(map(self._at, stretch)) for stretch in self._stretches if len(stretch) > 1)

    @property
    def dots(self) -> str:
        """Strokes of no length, which stay round however the plot is stretched."""
        return "".join(f"M{self._at(point)}h0" for point in self._marked)

    @property
    def whiskers(self) -> str:
        parts = []
        for point in self._marked:
            if point.stderr:
                x, (low, high) = self.x(point.step), map(self.y, _extent(point))
                parts.append(f"M{x:g} {low:g}V{high:g}")
                parts += [f"M{x - _CAP:g} {end:g}h{2 * _CAP:g}" for end in (low, high)]
        return "".join(parts)

    @property
    def band(self) -> str:
        outlines = []
        for stretch in self._stretches if self._is_dense else []:
            if len(stretch) > 1 and any(point.stderr for point in stretch):
                low = [f"{self.x(point.step):g} {self.y(_extent(point)[0]):g}" for point in stretch]
                high = [f"{self.x(point.step):g} {self.y(_extent(point)[1]):g}" for point in reversed(stretch)]
                outlines.append(f"M{' '.join(low + high)}Z")
        return "".join(outlines)

    @property
    def strips(self) -> list[Strip]:
        """One for each step at which the benchmark is due."""
        steps = list(self.curve.slots)
        edges = [0, *(self.x((before + after) / 2) for before, after in pairwise(steps)), 100]
        return [
            Strip(left, round(right - left, 2), step, step, self.curve.gap_at(step))
            for step, (left, right) in zip(steps, pairwise(edges), strict=True)
        ]

    @property
    def gaps(self) -> list[Strip]:
        merged = []
        for gap, strips in groupby(self.strips, key=lambda strip: strip.gap):
            if gap:
                row = list(strips)
                width = round(sum(strip.width for strip in row), 2)
                merged.append(Strip(row[0].left, width, row[0].first, row[-1].last, gap))
        return merged

    @property
    def _marked(self) -> list[Point]:
        """The points that get a dot and a whisker. One between two gaps has no line or band to show it."""
        return [point for stretch in self._stretches if len(stretch) == 1 or not self._is_dense for point in stretch]

    def _at(self, point: Point) -> str:
        return f"{self.x(point.step):g} {self.y(point.value):g}"


def _bounded(value: float) -> float:
    return max(-_LARGEST, min(_LARGEST, value))


def _extent(point: Point) -> tuple[float, float]:
    error = point.stderr or 0
    return _bounded(point.value - error), _bounded(point.value + error)


def _round_numbers(low: float, high: float, intervals: int) -> list[float]:
    """Evenly spaced multiples of 1, 2 or 5 that enclose a range."""
    if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):  # a flat curve
        room = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1
        low, high = (low if low == 0 else low - room), high + room
    rough = (high - low) / intervals
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.75)
    first, last = math.floor(low / spacing + 1e-6), math.ceil(high / spacing - 1e-6)
    return [index * spacing for index in range(first, last + 1)]


def _level_labels(levels: list[float]) -> dict[float, str]:
    decimals = max(0, -math.floor(math.log10(levels[1] - levels[0]) + 1e-6))
    plain = {level: f"{level:,.{decimals}f}" for level in levels}
    return plain if max(map(len, plain.values())) <= 7 else {level: f"{level:.4g}" for level in levels}


def _step_ticks(steps: list[int], intervals: int) -> list[int]:
    closest = min((after - before for before, after in pairwise(steps)), default=0)
    if closest * _MOST_STEP_LABELS >= steps[-1] - steps[0] and len(steps) <= intervals + 2:
        return steps
    margin = (steps[-1] - steps[0]) * _MARGIN
    ticks = _round_numbers(steps[0], steps[-1], intervals)
    return [int(tick) for tick in ticks if tick.is_integer() and steps[0] - margin <= tick <= steps[-1] + margin]


def _step_labels(steps: list[int]) -> dict[int, str]:
    in_thousands = all(step % 1000 == 0 for step in steps)
    return {step: f"{step // 1000}k" if in_thousands and step else str(step) for step in steps}
