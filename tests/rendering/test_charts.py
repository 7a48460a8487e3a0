"""The geometry of charts: axis ticks and badge positions."""

import math
from itertools import combinations

import pytest
from hypothesis import given, settings, strategies

from harness.rendering.charts import BADGE_WIDTH, build_linear_axis, build_log_axis, position_badges

COORDINATES = strategies.tuples(strategies.floats(0, 1), strategies.floats(0, 1))


@pytest.mark.parametrize("values", [[0], [100], [33.3, 33.3], [-12.5, 26], [11, 92.4], [0.004, 3500]])
def test_axis_spans_its_values_with_few_ticks(values):
    axes = [build_linear_axis("", values)]
    if min(values) > 0:
        axes.append(build_log_axis("", values))
    for axis in axes:
        assert all(0 <= axis.normalize_value(value) <= 1 for value in values)
        assert 2 <= len({label for _, label in axis.labeled_ticks}) == len(axis.ticks) <= 8


@settings(derandomize=True, max_examples=40, deadline=None)
@given(strategies.lists(COORDINATES, min_size=1, max_size=25))
def test_badge_covers_no_other_badge_or_anchor(anchors):
    badges = position_badges(range(len(anchors)), anchors)
    assert [badge.anchor for badge in badges] == anchors
    assert all(0 <= coordinate <= 1 for badge in badges for coordinate in badge.position)
    for first, second in combinations(badges, 2):
        assert math.dist(first.position, second.position) > BADGE_WIDTH - 1e-9
        assert math.dist(first.position, second.anchor) > BADGE_WIDTH - 1e-9
        assert math.dist(first.anchor, second.position) > BADGE_WIDTH - 1e-9


def test_isolated_badge_stays_on_its_anchor():
    badges = position_badges(range(3), [(0, 0), (0.5, 0.5), (0.5, 0.5)])
    assert badges[0].position == (0, 0)


def test_badge_stays_on_its_anchor_when_the_panel_is_full():
    badges = position_badges(range(400), [(0.5, 0.5)] * 400)
    assert badges[0].position != (0.5, 0.5)
    assert badges[-1].position == (0.5, 0.5)
