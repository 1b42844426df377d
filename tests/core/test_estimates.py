import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from align_mol.core import front, requirements
from align_mol.core.estimates import RATE, interval, lower_bound, upper_bound, win_rates, wins_on_all
from align_mol.core.requirements import Floor

# How to draw one value a prompt, its true mean, and its bounds.
POPULATIONS = {
    "normal scores": (lambda chance, n: chance.normal(3, 2, n), 3, None),
    "skewed scores": (lambda chance, n: chance.gamma(2, 1, n), 2, None),
    "even wins": (lambda chance, n: chance.binomial(1, 0.5, n), 0.5, RATE),
    "nearly all wins": (lambda chance, n: chance.binomial(1, 0.97, n), 0.97, RATE),
    "several replies a prompt": (lambda chance, n: chance.binomial(4, chance.beta(4, 1, n)) / 4, 0.8, RATE),
}


@pytest.mark.parametrize("prompts", [15, 60])
@pytest.mark.parametrize("population", POPULATIONS)
def test_intervals_cover_at_their_rate(population, prompts):
    (draw, truth, bounds), chance = POPULATIONS[population], np.random.default_rng(0)
    found = [interval(draw(chance, prompts), bounds) for _ in range(500)]
    # 500 trials put an exact 95% within 0.02. A count as coarse as 15 prompts at 0.97 cannot hit it exactly.
    assert 0.92 <= np.mean([each["low"] <= truth <= each["high"] for each in found]) <= 0.995


@pytest.mark.parametrize(("wins", "prompts"), [(0, 20), (3, 20), (45, 60), (60, 60)])
def test_bounds_on_counts_are_clopper_pearsons(wins, prompts):
    rates = np.arange(prompts) < wins
    assert lower_bound(rates, 0.01) == pytest.approx(beta.ppf(0.01, wins, prompts - wins + 1) if wins else 0, abs=0.01)
    exact = beta.ppf(0.99, wins + 1, prompts - wins) if wins < prompts else 1
    assert upper_bound(rates, 0.01) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("replies", [1, 4])
def test_a_trade_off_just_under_its_floor_passes_no_more_often_than_stated(replies):
    """The worst case: all five miss the floor by a hair. Looking at each at the full rate would pass far more."""
    chance, passes, naive = np.random.default_rng(0), [], []
    for _ in range(300):
        rates = chance.binomial(replies, 0.599, (5, 50)) / replies
        passes.append(np.max(requirements.bounds([[Floor(row, 0.6)] for row in rates], 0.8)) >= 0.6)
        naive.append(max(lower_bound(row, 0.2) for row in rates) >= 0.6)
    assert 0.02 < np.mean(passes) <= 0.2 < np.mean(naive)


def test_the_prompts_said_to_be_needed_are_about_enough():
    rates = np.arange(50) < 35
    needed = requirements.prompts_needed([Floor(rates, 0.6)], 0.95, 5)
    assert (
        lower_bound(np.arange(needed) < 0.7 * needed, 0.01) >= 0.6 > lower_bound(np.repeat(rates, needed // 75), 0.01)
    )
    assert requirements.prompts_needed([Floor(rates, 0.7)], 0.95, 5) is None


def test_wins_by_hand():
    ours, base = [[[2.0, 0.0]], [[1.0, 5.0]]], [[[1.0, 0.0]], [[0.0, 3.0]]]
    assert win_rates(ours, base).tolist() == [[2.5 / 4], [3 / 4]]
    assert wins_on_all(ours, base).tolist() == [1 / 4]


def test_a_front_by_hand():
    points = np.array([[0.9, 0.2], [0.8, 0.7], [0.72, 0.72], [0.4, 0.4], [0.1, 0.8]])
    assert front.dominated(points) == [False, False, False, True, False]
    assert front.hypervolumes(points[:, None], 1)[0] == pytest.approx(0.9 * 0.2 + 0.8 * 0.5 + 0.72 * 0.02 + 0.1 * 0.08)
    assert (front.knee(points), front.best_worst_case(points)) == (1, 2)
    weights = np.array([[w, 1 - w] for w in (1, 0.75, 0.5, 0.25, 0)])
    assert [front.order(weights, points, objective) for objective in (0, 1)] == [(10, 10), (8, 10)]


@given(st.lists(st.lists(st.integers(0, 10), min_size=3, max_size=3), min_size=1, max_size=8))
def test_no_rule_chooses_a_dominated_point_and_none_adds_volume(rows):
    points = np.array(rows) / 10
    beaten = np.array(front.dominated(points))
    assert not beaten[[front.knee(points), front.best_worst_case(points)]].any()
    assert front.hypervolumes(points[~beaten, None], 1) == pytest.approx(front.hypervolumes(points[:, None], 1))
