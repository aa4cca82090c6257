"""The geometry of one curve. Positions are percentages of the plot, so a chart fits any width without a script."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

from onsave.report.curves import Curve, Gap, Point

_MAX_ERROR_BARS = 48  # more would overlap, so they are drawn as a band
_MAX_STEP_LABELS = 7
_MARGIN = 0.03  # before the first step and after the last
_CAP = 0.55  # half the width of an error bar's cap
_MAX_VALUE = 1e300  # keeps differences finite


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
        ends = [end for point in curve.points.values() for end in _error_range(point)]
        intervals = 3 if small else 5
        y_values = _nice_ticks(min(ends), max(ends), intervals)
        self._bottom, self._top = y_values[0], y_values[-1]
        self._is_dense = len(curve.slots) > (_MAX_ERROR_BARS // 3 if small else _MAX_ERROR_BARS)
        self.x_ticks = {self.x(step): label for step, label in _step_labels(_step_ticks(steps, intervals)).items()}
        self.y_ticks = {self.y(y_value): label for y_value, label in _y_labels(y_values).items()}
        # The line breaks at each gap: a line across it would show scores that do not exist.
        scored = groupby(curve.slots, key=curve.points.__contains__)
        self._segments = [[curve.points[step] for step in segment] for is_scored, segment in scored if is_scored]

    def x(self, step: float) -> float:
        return round(100 * (step - self._left) / (self._right - self._left), 2)

    def y(self, value: float) -> float:
        return round(100 * (self._top - _clamp(value)) / (self._top - self._bottom), 2)

    @property
    def line(self) -> str:
        return "".join(
            "M" + " ".join(map(self._coordinates, segment)) for segment in self._segments if len(segment) > 1
        )

    @property
    def dots(self) -> str:
        """Zero-length strokes, which stay round when the plot is stretched."""
        return "".join(f"M{self._coordinates(point)}h0" for point in self._marked_points)

    @property
    def whiskers(self) -> str:
        parts = []
        for point in self._marked_points:
            if point.stderr:
                x, (low, high) = self.x(point.step), map(self.y, _error_range(point))
                parts.append(f"M{x:g} {low:g}V{high:g}")
                parts += [f"M{x - _CAP:g} {end:g}h{2 * _CAP:g}" for end in (low, high)]
        return "".join(parts)

    @property
    def band(self) -> str:
        outlines = []
        for segment in self._segments if self._is_dense else []:
            if len(segment) > 1 and any(point.stderr for point in segment):
                low = [f"{self.x(point.step):g} {self.y(_error_range(point)[0]):g}" for point in segment]
                high = [f"{self.x(point.step):g} {self.y(_error_range(point)[1]):g}" for point in reversed(segment)]
                outlines.append(f"M{' '.join(low + high)}Z")
        return "".join(outlines)

    @property
    def strips(self) -> list[Strip]:
        """One for each step that should have a score."""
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
    def _marked_points(self) -> list[Point]:
        """The points that get a dot and an error bar. In a dense chart, only isolated points, which have no line."""
        return [point for segment in self._segments if len(segment) == 1 or not self._is_dense for point in segment]

    def _coordinates(self, point: Point) -> str:
        return f"{self.x(point.step):g} {self.y(point.value):g}"


def _clamp(value: float) -> float:
    return max(-_MAX_VALUE, min(_MAX_VALUE, value))


def _error_range(point: Point) -> tuple[float, float]:
    error = point.stderr or 0
    return _clamp(point.value - error), _clamp(point.value + error)


def _nice_ticks(low: float, high: float, intervals: int) -> list[float]:
    """Evenly spaced multiples of 1, 2 or 5 that enclose a range."""
    if high - low <= max(abs(high) * 1e-9, 1 / _MAX_VALUE):  # a flat curve
        padding = abs(high) / 10 if abs(high) > 1 / _MAX_VALUE else 1
        low, high = (low if low == 0 else low - padding), high + padding
    rough = (high - low) / intervals
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.75)
    first, last = math.floor(low / spacing + 1e-6), math.ceil(high / spacing - 1e-6)
    return [index * spacing for index in range(first, last + 1)]


def _y_labels(y_values: list[float]) -> dict[float, str]:
    decimals = max(0, -math.floor(math.log10(y_values[1] - y_values[0]) + 1e-6))
    plain = {y_value: f"{y_value:,.{decimals}f}" for y_value in y_values}
    return plain if max(map(len, plain.values())) <= 7 else {y_value: f"{y_value:.4g}" for y_value in y_values}


def _step_ticks(steps: list[int], intervals: int) -> list[int]:
    closest = min((after - before for before, after in pairwise(steps)), default=0)
    if closest * _MAX_STEP_LABELS >= steps[-1] - steps[0] and len(steps) <= intervals + 2:
        return steps
    margin = (steps[-1] - steps[0]) * _MARGIN
    ticks = _nice_ticks(steps[0], steps[-1], intervals)
    return [int(tick) for tick in ticks if tick.is_integer() and steps[0] - margin <= tick <= steps[-1] + margin]


def _step_labels(steps: list[int]) -> dict[int, str]:
    in_thousands = all(step % 1000 == 0 for step in steps)
    return {step: f"{step // 1000}k" if in_thousands and step else str(step) for step in steps}
