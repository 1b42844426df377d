import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from align_mol.core.divergences import DIVERGENCES, kl, squared
from align_mol.core.optimum import best_scores, least_risk
from align_mol.core.risk import Targets, chances_to_differ, densities, mean_chance_to_differ, pooled_spread, risks
from align_mol.core.scalarization import RunningRisks, scalarize

margin = st.floats(-30, 30)


def number(*values):
    return torch.tensor(values, dtype=torch.float64)


def targets(rewards, present=None, vetoed=None, in_pool=None, pair_weights=None):
    rewards = torch.as_tensor(rewards, dtype=torch.float64)
    prompts, objectives, candidates = rewards.shape
    return Targets(
        rewards,
        torch.ones(prompts, candidates).bool() if present is None else torch.tensor(present).bool(),
        torch.zeros(prompts, candidates).bool() if vetoed is None else torch.as_tensor(vetoed).bool(),
        densities(torch.ones(prompts, objectives).bool() if in_pool is None else torch.tensor(in_pool).bool()),
        torch.ones(prompts, objectives, candidates, candidates) if pair_weights is None else pair_weights,
    )


def test_divergences_by_hand():
    # t = 3/4 against g = 1/2: 0.75·ln 1.5 + 0.25·ln 0.5. The other way round it is 0.1438.
    assert kl(number(math.log(3)), number(0)).item() == pytest.approx(0.130812, abs=1e-6)
    assert kl(number(0), number(math.log(3))).item() == pytest.approx(0.143841, abs=1e-6)
    assert squared(number(3), number(1)).item() == 0.5


@given(margin, margin, st.sampled_from(list(DIVERGENCES.values())))
def test_a_divergence_is_zero_at_the_target_and_blind_to_the_order_of_a_pair(target, predicted, divergence):
    value = divergence(number(target), number(predicted)).item()
    assert value >= -1e-12
    assert divergence(number(target), number(target)).item() == pytest.approx(0, abs=1e-12)
    assert divergence(number(-target), number(-predicted)).item() == pytest.approx(value, abs=1e-9)


def test_risk_by_hand_with_ragged_candidates_and_unequal_pools():
    rewards = [[[2, 0, 0], [0, 0, 4]], [[4, 0, 99], [99, 0, 0]]]
    found = targets(rewards, present=[[1, 1, 1], [1, 1, 0]], in_pool=[[1, 1], [1, 0]])
    scores = number([1, 0, 0], [0, 0, 99])
    first = ((1 + 1 + 0) / 3 + 16) / 2 / 8
    second = (1 + 25 + 16) / 3 / 8
    assert risks(scores, found, squared).tolist() == pytest.approx([first, second])


@given(st.floats(0.05, 0.95), st.integers(0, 1000))
def test_the_optimum_for_two_candidates_is_the_density_weighted_mixture(weight, seed):
    generator = torch.Generator().manual_seed(seed)
    rewards = torch.randn(5, 2, 2, generator=generator, dtype=torch.float64)
    pair_weights = 0.2 + torch.rand(5, 2, 2, 2, generator=generator)
    in_pool = [[1, 0], [1, 0], [1, 1], [1, 1], [0, 1]]
    share = number(weight / 4, (1 - weight) / 3) * torch.tensor(in_pool) * pair_weights[..., 0, 1]
    expected = (share * (rewards[..., 0] - rewards[..., 1]).sigmoid()).sum(1) / share.sum(1)
    scores = best_scores(targets(rewards, in_pool=in_pool, pair_weights=pair_weights), number(weight, 1 - weight), kl)
    torch.testing.assert_close((scores[:, 0] - scores[:, 1]).sigmoid(), expected, atol=2e-3, rtol=0)


def test_the_optimum_of_squared_is_the_weighted_sum_of_rewards():
    rewards = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights = number(0.5, 0.3, 0.2)
    scores, expected = best_scores(targets(rewards), weights, squared), (weights[:, None] * rewards).sum(1)
    torch.testing.assert_close(scores - scores[:, :1], expected - expected[:, :1], atol=1e-3, rtol=0)


def test_tchebycheff_optimum_by_hand():
    # Targets +2 and −2: 0.8·(2 − s)² = 0.2·(2 + s)² at s = 2/3.
    least = least_risk(targets([[[2, 0], [0, 2]]]), number(0.8, 0.2), squared, "tchebycheff")
    assert least == pytest.approx(0.8 * (4 / 3) ** 2 / 8, abs=1e-4)


@given(st.integers(0, 1000), st.sampled_from(["linear", "tchebycheff"]))
def test_no_scores_beat_the_least_risk(seed, scalarization):
    generator = torch.Generator().manual_seed(seed)
    found, weights = targets(torch.randn(2, 2, 3, generator=generator)), number(0.7, 0.3)
    good = best_scores(found, weights, kl) + 0.05 * torch.randn(2, 3, generator=generator)
    assert scalarize(scalarization, weights, risks(good, found, kl)) >= least_risk(found, weights, kl, scalarization)


def test_training_on_running_averages_finds_the_tchebycheff_point_under_noise():
    """The second objective's batch risk is very noisy, which draws a maximum over batches towards it."""
    noise = torch.Generator().manual_seed(0)
    score, running, weights = torch.zeros((), requires_grad=True), RunningRisks(2), torch.tensor([0.8, 0.2])
    for step in range(2000):
        batch = torch.stack([(score - 2) ** 2, (score + 2) ** 2 * 5 * (torch.rand((), generator=noise) < 0.2)])
        (gradient,) = torch.autograd.grad(running.coefficients("tchebycheff", weights) @ batch, score)
        score.data -= 0.02 * (1 - step / 2000) * gradient
        running.update(weights * batch)
    assert score.item() == pytest.approx(2 / 3, abs=0.2)


@pytest.mark.parametrize("divergence", DIVERGENCES.values())
@pytest.mark.parametrize("weight", [1.0, 0.8, 0.0])
def test_a_vetoed_candidate_comes_last_at_every_weight(divergence, weight):
    rewards, weights = [[[3, 0, 1], [-3, 0, 0]]], number(weight, 1 - weight)
    assert best_scores(targets(rewards, vetoed=[[1, 0, 0]]), weights, divergence).argmin() == 0
    if weight > 0.5:
        assert best_scores(targets(rewards), weights, divergence).argmax() == 0


def test_a_veto_counts_even_where_the_pair_is_a_sure_tie():
    found = targets([[[3, 0, 1]]], vetoed=[[1, 0, 0]], pair_weights=torch.zeros(1, 1, 3, 3))
    scores = best_scores(found, number(1), kl)[0]
    assert scores[0] < scores[1:].min() - 3


@given(st.lists(st.floats(-1000, 1000), min_size=2, max_size=5))
def test_the_chance_to_differ_is_that_of_one_yes_and_one_no(log_odds):
    yes = number(*log_odds).sigmoid()
    first_only = torch.outer(yes, 1 - yes)
    torch.testing.assert_close(number(*chances_to_differ(log_odds)), first_only + first_only.T)


def test_the_mean_chance_to_differ_counts_each_prompt_once():
    assert mean_chance_to_differ([[99, 99, -99], [0, 7]]) == pytest.approx((2 / 3 + 1 / 2) / 2)


def test_spread_is_within_prompts_and_pooled():
    assert pooled_spread([[1, 3], [100, 100, 106]]) == pytest.approx(math.sqrt((2 + 24) / 3))
    assert pooled_spread([[0.1, 0.1, 0.1]]) == 0
