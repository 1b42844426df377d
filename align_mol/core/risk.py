"""Pseudo-labels, and each objective's risk on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from align_mol.core.divergences import Divergence

# The target margin against a vetoed candidate: σ(10) is 1 to four places, and `squared` needs a finite number.
VETO_MARGIN = 10.0


@dataclass(frozen=True)
class Targets:
    rewards: Tensor  # [P, K, N] calibrated, so that σ(r_i − r_j) is the chance that i beats j
    present: Tensor  # [P, N] false where a prompt has fewer than N candidates
    vetoed: Tensor  # [P, N]
    density: Tensor  # [P, K] see `densities`
    pair_weights: Tensor  # [P, K, N, N] how much a pair counts for an objective, 1 on average

    def select(self, prompts: list[int], device: torch.device | str = "cpu") -> "Targets":
        return Targets(*(field[prompts].to(device) for field in vars(self).values()))


def densities(in_pool: Tensor, shares: Tensor | None = None) -> Tensor:
    """Weights [P, K] that turn a mean over all prompts into a mean over each objective's own pool.

    If these are not all the prompts, `shares` [K] says how many of all are in each pool.
    """
    return torch.where(in_pool, 1 / (in_pool.float().mean(0) if shares is None else shares), 0.0)


def chances_to_differ(log_odds: Sequence[float]) -> list[list[float]]:
    """[N] to [N, N]: the chance that one of two candidates is a yes and the other a no.

    Only such pairs get a label, so this is the density of a yes-no objective's pairs, up to a factor.
    """
    leanings = [math.tanh(each / 2) for each in log_odds]  # P(yes) − P(no)
    return [[(1 - a * b) / 2 for b in leanings] for a in leanings]


def mean_chance_to_differ(by_prompt: Iterable[Sequence[float]]) -> float:
    """Over a prompt's pairs, then over the prompts, as `risks` averages."""
    return fmean(
        fmean(chance for i, row in enumerate(chances_to_differ(log_odds)) for chance in row[:i])
        for log_odds in by_prompt
    )


def margins(scores: Tensor) -> Tensor:
    """[..., N] to [..., N, N]: s_i − s_j."""
    return scores[..., :, None] - scores[..., None, :]


def risks(scores: Tensor, targets: Targets, divergence: Divergence) -> Tensor:
    """R_k = mean over pool k's prompts and pairs i < j of w_kij · D(r_ki − r_kj, s_i − s_j). Scores [P, N] to [K].

    A pair that a veto decides has that target instead, and a weight of 1.
    """
    veto = margins(-targets.vetoed.to(scores.dtype))[:, None]
    wanted = torch.where(veto != 0, VETO_MARGIN * veto, margins(targets.rewards))
    losses = divergence(wanted.to(scores.dtype), margins(scores)[:, None]) * targets.pair_weights.where(veto == 0, 1)
    pairs = (targets.present[:, :, None] & targets.present[:, None, :]).triu(1)[:, None]
    return ((losses * pairs).sum((2, 3)) / pairs.sum((2, 3)) * targets.density).mean(0)


def pull(targets: Targets, weights: Tensor, divergence: Divergence) -> Tensor:
    """[P, N]: how hard the loss at these weights pulls each candidate up from the base. Down is negative."""
    with torch.enable_grad():
        scores = torch.zeros_like(targets.present, dtype=targets.rewards.dtype, requires_grad=True)
        return -torch.autograd.grad(risks(scores, targets, divergence) @ weights, scores)[0]


def pooled_spread(by_prompt: Iterable[Sequence[float]]) -> float:
    """The standard deviation of scores within prompts, pooled over all prompts."""
    squares, freedom = 0.0, 0
    for scores in by_prompt:
        shifted = [score - scores[0] for score in scores]  # exactly zero where a prompt's scores are all equal
        mean = sum(shifted) / len(shifted)
        squares += sum((score - mean) * (score - mean) for score in shifted)
        freedom += len(shifted) - 1
    return math.sqrt(squares / freedom)
