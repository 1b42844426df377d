import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from align_mol.core.preferences import Comparisons, cross_calibrate, fit_linear, fit_scale, quality


def disjoint_pairs(target, group=None):
    count = len(target)
    return Comparisons(
        torch.arange(count), count + torch.arange(count), target, torch.arange(count) if group is None else group
    )


def test_quality_by_hand():
    margins = torch.tensor([1.0, 1.0, -1.0, 1.0], dtype=torch.float64) * math.log(3)
    found = quality(margins, margins, disjoint_pairs(torch.tensor([1, 1, 1, 0.5])))
    assert found["accuracy"] == pytest.approx(2 / 3)
    assert found["log_loss"] == pytest.approx(-(2.5 * math.log(0.75) + 1.5 * math.log(0.25)) / 4)
    assert found["calibration_error"] == pytest.approx(0.75 - 2.5 / 4)


@given(st.floats(1e-6, 1e6))
def test_calibration_undoes_any_units(units):
    truth = torch.linspace(-3, 3, 2000)
    assert fit_scale(truth * units, truth.sigmoid()) * units == pytest.approx(1, abs=0.01)


def test_calibration_is_finite_on_separable_pairs_and_zero_on_backward_ones():
    assert fit_scale(torch.ones(8), torch.ones(8)) == pytest.approx(math.log(9), abs=1e-3)
    assert fit_scale(-torch.ones(8), torch.ones(8)) == 0


@pytest.mark.parametrize("soft", [False, True])
def test_a_linear_model_recovers_calibrated_weights(soft):
    torch.manual_seed(0)
    features, truth = torch.randn(4000, 5), torch.tensor([1.0, -1.0, 0.5, 0, 0])
    chance = ((features[:2000] - features[2000:]) @ truth).sigmoid()
    weights, _ = fit_linear(features, disjoint_pairs(chance if soft else chance.bernoulli()))
    torch.testing.assert_close(weights, truth, atol=0.02 if soft else 0.15, rtol=0)


def test_what_a_prompts_replies_share_hardly_biases_the_weights():
    torch.manual_seed(0)
    features = (torch.randn(2, 2000, 2) + torch.randn(2000, 2) * torch.tensor([1.5, 0.0])).flatten(0, 1)
    weights, _ = fit_linear(features, disjoint_pairs((features[:2000] - features[2000:]).sum(1).sigmoid()))
    torch.testing.assert_close(weights, torch.ones(2), atol=0.06, rtol=0)


def test_easy_pairs_do_not_credit_the_lack_of_another_quality():
    """Most of the worse replies have the second quality, but so do some of the better ones."""
    first, second, both, neither = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]) - 0.5
    features = torch.stack([*[first, both, first] * 20, *[second, second, neither] * 20])
    weights, _ = fit_linear(features, disjoint_pairs(torch.ones(60)))
    assert abs(weights[1]) < 0.07 * weights[0]  # differences alone give 0.13


def test_swapping_a_pairs_sides_and_its_target_changes_nothing():
    torch.manual_seed(0)
    features, pairs = torch.randn(80, 3), disjoint_pairs(torch.rand(40))
    swapped = replace(pairs, first=pairs.second, second=pairs.first, target=1 - pairs.target)
    torch.testing.assert_close(fit_linear(features, swapped)[1], -fit_linear(features, pairs)[1], atol=1e-2, rtol=0)


def test_yes_no_pairs_also_fix_the_level_that_differences_cannot():
    features = torch.tensor([[3.0, 1.0]] * 20 + [[1.0, 1.0]] * 20)
    pairs = disjoint_pairs(torch.ones(20))
    assert (features @ fit_linear(features, pairs, [0.3])[0]).min() > 0
    scores = features @ fit_linear(features, replace(pairs, yes_no=torch.ones(20).bool()), [0.3])[0]
    assert scores[0] > 0.5 and scores[-1] < -0.5
    scores = features @ fit_linear(features, replace(pairs, yes_no=torch.ones(20).bool()), [0.01])[0]
    assert scores[0] > 1 and scores[-1] < -1


def test_noise_looks_like_chance_though_each_prompt_repeats_its_pair():
    """Folds that split a prompt would find its copy in the training folds and score 100%."""
    torch.manual_seed(0)
    features = torch.randn(2, 60, 400).repeat(1, 3, 1).flatten(0, 1)
    pairs = disjoint_pairs(torch.ones(180), torch.arange(60).repeat(3))
    found = quality(*cross_calibrate(fit_linear(features, pairs)[1], pairs), pairs)
    assert found["accuracy_error"] == pytest.approx(0.5 / math.sqrt(60))
    assert abs(found["accuracy"] - 0.5) < 2.5 * found["accuracy_error"]
    assert found["log_loss"] > 0.66
