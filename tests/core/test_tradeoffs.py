import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from align_mol import AlignMolError
from align_mol.core import tradeoffs


def test_the_grid_for_two_objectives():
    assert tradeoffs.grid(2, 3) == [(1, 0), (0.5, 0.5), (0, 1)]
    assert tradeoffs.label((0.7, 0.3), ["helpful", "agreeable"]) == "helpful-0.7_agreeable-0.3"


@given(st.integers(1, 5), st.integers(2, 6))
def test_a_grid_is_distinct_points_on_the_simplex(objectives, points):
    grid = tradeoffs.grid(objectives, points)
    assert len(set(grid)) == len(grid) == math.comb(points + objectives - 2, objectives - 1)
    assert all(min(point) >= 0 and sum(point) == pytest.approx(1) for point in grid)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=5).filter(any))
def test_any_weights_are_a_blend_of_the_centre_and_some_corners(counts):
    weights = [count / sum(counts) for count in counts]
    shares = torch.tensor(tradeoffs.blend(weights))
    assert shares[:-1].min() == 0 and shares[-1] >= 0
    assert (shares @ torch.tensor(tradeoffs.anchors(len(counts)))).tolist() == pytest.approx(weights, abs=1e-6)


@given(st.integers(2, 6))
def test_an_anchor_is_no_blend_of_the_others(objectives):
    shares = torch.tensor([*map(tradeoffs.blend, tradeoffs.anchors(objectives))])
    torch.testing.assert_close(shares, torch.eye(objectives + 1))


def test_weights_are_scaled_and_put_in_order():
    assert tradeoffs.normalize({"c": 3, "a": 1}, ["a", "b", "c"]) == (0.25, 0, 0.75)


@pytest.mark.parametrize("weights", [{"helpfull": 1}, {"helpful": -1}, {"helpful": 0}, {"helpful": math.nan}, {}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(AlignMolError):
        tradeoffs.normalize(weights, ["helpful", "agreeable"])
