"""Pseudo-labels, and each objective's risk on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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

    def select(self, prompts: list[int], device: torch.device | str = "cpu") -> "Targets":
        return Targets(*(field[prompts].to(device) for field in vars(self).values()))


def densities(in_pool: Tensor, shares: Tensor | None = None) -> Tensor:
    """Weights [P, K] that turn a mean over all prompts into a mean over each objective's own pool.

    If these are not all the prompts, `shares` [K] says how many of all are in each pool.
    """
    return torch.where(in_pool, 1 / (in_pool.float().mean(0) if shares is None else shares), 0.0)


def margins(scores: Tensor) -> Tensor:
    """[..., N] to [..., N, N]: s_i − s_j."""
    return scores[..., :, None] - scores[..., None, :]


def _target_margins(targets: Targets) -> Tensor:
    """[P, K, N, N]: r_ki − r_kj, unless a veto decides the pair."""
    veto = margins(-targets.vetoed.to(targets.rewards.dtype))[:, None]
    return torch.where(veto != 0, VETO_MARGIN * veto, margins(targets.rewards))


def risks(scores: Tensor, targets: Targets, divergence: Divergence) -> Tensor:
    """R_k = mean over pool k's prompts and over pairs i < j of D(r_ki − r_kj, s_i − s_j). Scores [P, N] to [K]."""
    losses = divergence(_target_margins(targets).to(scores.dtype), margins(scores)[:, None])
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
