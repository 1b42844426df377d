"""Bradley-Terry models on labeled pairs: fitting, calibration and held-out quality. L is the number of pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus

from align_mol.core.minimize import minimize

FOLDS = 5
PENALTIES = (1e1, 3e0, 1e0, 3e-1, 1e-1, 3e-2, 1e-2, 1e-3)  # for features with a mean square norm of 1
_ALONE = 0.03  # enough to decide what the pairs leave open, and too little to bias what they do not


@dataclass(frozen=True)
class Comparisons:
    first: Tensor  # [L] index of a reply
    second: Tensor  # [L]
    target: Tensor  # [L] the chance that the first is better; 0.5 is a tie
    group: Tensor  # [L] 0, 1, 2, ... in random order; pairs of one conversation share a number
    yes_no: Tensor | None = None  # [L] true where the first reply is labeled yes and the second no

    @property
    def fold(self) -> Tensor:
        return self.group % FOLDS

    def margins(self, scores: Tensor) -> Tensor:
        return scores[self.first] - scores[self.second]


def fit_scale(margins: Tensor, target: Tensor) -> float:
    """The factor a ≥ 0 at which σ(a · margin) has the least log-loss.

    Targets are pulled towards 1/2 by one pair's worth (Platt's correction), which keeps a finite when every
    pair is ranked rightly.
    """
    size = float(margins.abs().mean())
    if size == 0:
        return 0.0
    unit, softened = margins.double() / size, (target.double() * len(target) + 1) / (len(target) + 2)
    scale = minimize(lambda a: cross_entropy(a * unit, softened), torch.zeros((), dtype=torch.float64))
    return max(float(scale), 0.0) / size


def _best(options: Tensor, target: Tensor) -> tuple[int, float]:
    """Which row of margins [options, L] has the least log-loss once scaled, and its scale."""
    scales = [fit_scale(margins, target) for margins in options]
    losses = [float(cross_entropy(a * m.double(), target.double())) for a, m in zip(scales, options, strict=True)]
    best = losses.index(min(losses))
    return best, scales[best]


def cross_calibrate(options: Tensor, pairs: Comparisons) -> tuple[Tensor, Tensor]:
    """Each pair's margin, raw and scaled, with the row of `options` and the scale chosen on the other folds."""
    raw, scaled = torch.zeros(2, options.shape[1], dtype=torch.float64)
    for fold in pairs.fold.unique():
        held = pairs.fold == fold
        best, scale = _best(options[:, ~held], pairs.target[~held])
        raw[held] = options[best, held].double()
        scaled[held] = scale * raw[held]
    return raw, scaled


def fit_linear(features: Tensor, pairs: Comparisons, penalties: Sequence[float] = PENALTIES) -> tuple[Tensor, Tensor]:
    """Calibrated weights [D] for features [replies, D], and out-of-fold margins [penalties, L].

    This is L2-penalized logistic regression on the pairs' differences. One model per fold and one on all pairs are
    solved together. The penalty and a final scale are those with the least out-of-fold log-loss.

    Each reply's own score is fitted too: fully in a yes-no pair, as the log-odds of its label, and a little in any
    other, as the log-odds of being the better one. Pairs that are easy to separate leave much open, and their
    differences alone would credit whatever the worse replies happen to lack, such as another objective's quality.
    """
    size = features.square().sum(1).mean().sqrt().clamp_min(1e-12)
    inputs, basis = features / size, None
    if len(inputs) < inputs.shape[1]:  # the solution lies in the span of the replies
        basis, triangle = torch.linalg.qr(inputs.T)
        inputs = triangle.T
    trains_on = (pairs.fold[:, None] != torch.arange(FOLDS + 1)).float()
    target = pairs.target[:, None].float().expand_as(trains_on)
    lead = 2 * pairs.target[:, None].float() - 1
    alone = _ALONE * lead.abs() * trains_on
    if pairs.yes_no is not None:
        alone[pairs.yes_no] = trains_on[pairs.yes_no]
    weights = torch.zeros(inputs.shape[1], FOLDS + 1)
    fits, held_out = [], []
    for penalty in penalties:

        def loss(w: Tensor, penalty: float = penalty) -> Tensor:
            scores = inputs @ w
            errors = cross_entropy(pairs.margins(scores), target, trains_on, reduction="sum")
            singly = softplus(-lead.sign() * scores[pairs.first]) + softplus(lead.sign() * scores[pairs.second])
            return errors + (alone * singly).sum() + penalty / 2 * w.square().sum()

        weights = minimize(loss, weights, iterations=60)
        fits.append(weights[:, FOLDS])
        held_out.append(pairs.margins(inputs @ weights).gather(1, pairs.fold[:, None])[:, 0])
    margins = torch.stack(held_out)
    best, scale = _best(margins, pairs.target)
    return scale * (fits[best] if basis is None else basis @ fits[best]) / size, margins


def quality(raw: Tensor, scaled: Tensor, pairs: Comparisons) -> dict[str, Any]:
    """Accuracy with its standard error, log-loss and calibration error of held-out margins.

    Accuracy leaves out the ties among the labels and gives half a point for a margin of 0. Its standard error treats
    a conversation's pairs as one observation, and is the one that guessing would have. Calibration error is the mean
    gap between confidence and outcome over five bins of confidence. `reliability` lists the bins.
    """
    target = pairs.target.double()
    decided = target != 0.5
    agreement = raw.sign() * (target - 0.5).sign()
    per_group = torch.bincount(pairs.group, agreement)
    confidence = scaled.abs().sigmoid()
    outcome = 0.5 + scaled.sign() * (target - 0.5)
    bins = ((confidence - 0.5) * 10).long().clamp(max=4)
    count = max(int(decided.sum()), 1)
    return {
        "pairs": len(target),
        "accuracy": 0.5 + float(agreement.sum()) / count / 2,
        "accuracy_error": math.sqrt(float(per_group.square().sum())) / count / 2,
        "log_loss": float(cross_entropy(scaled, target)),
        "calibration_error": float(torch.bincount(bins, confidence - outcome).abs().sum()) / len(target),
        "reliability": [
            {
                "pairs": int(rows.sum()),
                "confidence": float(confidence[rows].mean()),
                "right": float(outcome[rows].mean()),
            }
            for rows in bins == bins.unique()[:, None]
        ],
    }
