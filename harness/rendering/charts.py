"""Charts as data, with their geometry. The report renders them as HTML, and `--figures` as PDF and PNG.

Scores are percentages.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from harness.core.array_types import FloatArray

BADGE_WIDTH = 0.08  # with its margin, as a fraction of the width of the report's narrowest panel
_BADGE_GRID_SIZE = 51  # candidate positions along each side of a panel
_MAX_TICK_INTERVALS = 5

PanelCoordinates = tuple[float, float]  # fractions of the width and height, from the lower left corner


@dataclass(frozen=True)
class ChartAxis:
    title: str
    ticks: tuple[float, ...]  # the first and the last are the axis limits
    is_logarithmic: bool = False
    tick_prefix: str = ""  # a unit before each tick label, such as "$"

    def normalize_value(self, value: float) -> float:
        """Return the position of `value`, from 0 at the first tick to 1 at the last."""
        low, high = self.ticks[0], self.ticks[-1]
        if self.is_logarithmic:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    @property
    def labeled_ticks(self) -> list[tuple[float, str]]:
        """The normalized position and the label of each tick."""
        return [(self.normalize_value(tick), self.tick_prefix + _format_tick(tick)) for tick in self.ticks]


@dataclass(frozen=True)
class ChartPoint:
    value: float
    interval: tuple[float, float] | None = None  # the confidence interval
    is_filled: bool = True

    @property
    def extent(self) -> tuple[float, ...]:
        """The values that an axis must span to show this point."""
        return self.value, *(self.interval or ())

    def __str__(self) -> str:
        interval = f" [{self.interval[0]:.1f}, {self.interval[1]:.1f}]" if self.interval else ""
        return f"{self.value:.1f}{interval}"


@dataclass(frozen=True)
class DotChartRow:
    group: str  # the heading under which the row is shown
    name: str
    points: Sequence[ChartPoint | None]  # one for each panel


@dataclass(frozen=True)
class DotChart:
    """A dot plot with a row for each system, and with panels side by side on a shared scale."""

    title: str
    caption: str
    axis: ChartAxis
    panel_titles: Sequence[str]
    rows: Sequence[DotChartRow]
    has_zero_line: bool = False

    @property
    def groups(self) -> dict[str, list[DotChartRow]]:
        """The rows by group heading, in order of first occurrence."""
        groups: dict[str, list[DotChartRow]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups


@dataclass(frozen=True)
class HeatmapCell:
    text: str  # a formatted number
    intensity: float  # from 0 to 1


@dataclass(frozen=True)
class HeatmapColumn:
    group: str  # the heading under which the column is shown; the columns of a group are adjacent
    name: str
    cells: Sequence[HeatmapCell | None]  # one for each row


@dataclass(frozen=True)
class Heatmap:
    title: str
    caption: str
    row_labels: Sequence[str]
    columns: Sequence[HeatmapColumn]


@dataclass(frozen=True)
class LineSeries:
    """Points joined by a line, each after its x value."""

    legend_number: int
    points: Sequence[tuple[float, ChartPoint]]


@dataclass(frozen=True)
class ReferenceLine:
    """A dashed horizontal line, for a system that has no value on the x axis."""

    legend_number: int
    value: float


@dataclass(frozen=True)
class LinePanel:
    title: str
    y_axis: ChartAxis
    series: Sequence[LineSeries]
    reference_lines: Sequence[ReferenceLine] = ()


@dataclass(frozen=True)
class Badge:
    """A circled legend number that identifies a series in the HTML report."""

    legend_number: int
    anchor: PanelCoordinates  # the last point of the series
    position: PanelCoordinates


@dataclass(frozen=True)
class LineChart:
    title: str
    caption: str
    x_axis: ChartAxis
    panels: Sequence[LinePanel]
    legend: Sequence[str]  # indexed by `legend_number - 1`

    def position_panel_badges(self, panel: LinePanel) -> list[Badge]:
        """Return a badge for each series of `panel`, in the same order."""
        last_points = [series.points[-1] for series in panel.series]
        anchors = [
            (self.x_axis.normalize_value(x), panel.y_axis.normalize_value(point.value))
            for x, point in last_points
        ]
        return position_badges([series.legend_number for series in panel.series], anchors)


Chart = DotChart | Heatmap | LineChart


def build_percent_point(value: float, interval: tuple[float, float], *, is_filled: bool = True) -> ChartPoint:
    """Return a point in percent, from `value` and its confidence `interval` as fractions."""
    return ChartPoint(100 * value, (100 * interval[0], 100 * interval[1]), is_filled)


def collect_series_extents(all_series: Sequence[LineSeries]) -> list[float]:
    """Return the values that the y axis must span to show `all_series`."""
    return [value for series in all_series for _, point in series.points for value in point.extent]


def build_linear_axis(title: str, values: Sequence[float], *, min_step: float = 1) -> ChartAxis:
    """Return an axis that spans `values`, with a tick step of 1, 2 or 5 times a power of ten."""
    low, high = min(values), max(values)
    raw_step = max((high - low) / _MAX_TICK_INTERVALS, min_step)
    magnitude = 10.0 ** math.floor(math.log10(raw_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= raw_step)
    first_index = math.floor(round(low / step, 6))
    last_index = math.ceil(round(high / step, 6))
    # If all values are on one tick, the axis extends from it by one step towards zero.
    if first_index == last_index:
        if first_index > 0:
            first_index -= 1
        else:
            last_index += 1
    return ChartAxis(title, tuple(step * index for index in range(first_index, last_index + 1)))


def build_log_axis(title: str, values: Sequence[float], tick_prefix: str = "") -> ChartAxis:
    """Return a logarithmic axis that spans the positive `values`, with up to three ticks per decade."""
    low, high = min(values), max(values)
    exponents = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        candidate_ticks = [factor * 10.0**exponent for exponent in exponents for factor in factors]
        first_tick = max(tick for tick in candidate_ticks if tick < low)
        last_tick = min(tick for tick in candidate_ticks if tick > high)
        ticks = tuple(tick for tick in candidate_ticks if first_tick <= tick <= last_tick)
        if len(ticks) <= _MAX_TICK_INTERVALS + 1:
            break
    return ChartAxis(title, ticks, is_logarithmic=True, tick_prefix=tick_prefix)


def _format_tick(value: float) -> str:
    """Return `value` in fixed-point notation, without trailing zeros."""
    return f"{value:,.8f}".rstrip("0").rstrip(".").replace("-", "−")


def position_badges(legend_numbers: Sequence[int], anchors: Sequence[PanelCoordinates]) -> list[Badge]:
    """Return a badge for each anchor, placed greedily so that none covers another badge or its anchor.

    A badge stays on its anchor if no other anchor is within `BADGE_WIDTH`. Otherwise it moves to the nearest
    free position on a grid, if there is one.
    """
    free_positions = np.array(list(product(np.linspace(0, 1, _BADGE_GRID_SIZE), repeat=2)))
    for anchor in anchors:
        free_positions = free_positions[_compute_distances(free_positions, anchor) >= BADGE_WIDTH]
    badges = []
    for legend_number, anchor in zip(legend_numbers, anchors, strict=True):
        is_isolated = sum(math.dist(anchor, other_anchor) < BADGE_WIDTH for other_anchor in anchors) == 1
        position = anchor
        if not is_isolated and len(free_positions):
            nearest_index = _compute_distances(free_positions, anchor).argmin()
            position = tuple(free_positions[nearest_index].tolist())
            free_positions = free_positions[_compute_distances(free_positions, position) >= BADGE_WIDTH]
        badges.append(Badge(legend_number, anchor, position))
    return badges


def _compute_distances(positions: FloatArray, origin: PanelCoordinates) -> FloatArray:
    distances: FloatArray = np.linalg.norm(positions - origin, axis=1)
    return distances
