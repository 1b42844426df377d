"""One noiseless task and one noisy task that disagree. Hard pseudo-labels hide the noise, and so shift the weights."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from align_mol.core.divergences import kl
from align_mol.core.minimize import minimize
from align_mol.core.scalarization import scalarize

CHANCES = torch.tensor([1.0, 0.3]).double()  # of the label 1, at the one input that both tasks have
WEIGHTS = torch.tensor([0.4, 0.6]).double()  # so 1 is the better guess: 0.4 + 0.6 · 0.3 > 1/2
SIZES = 4, 16, 64, 256, 1024, 4096


def excess(pseudo_labels: Tensor) -> float:
    """The mean excess 0-1 risk of the guesses that are distilled from pseudo-labels [repeats, tasks]."""

    def loss(odds: Tensor) -> Tensor:
        return scalarize("linear", WEIGHTS, kl(pseudo_labels.logit(1e-9), odds[:, None]))

    guesses = minimize(loss, torch.zeros(len(pseudo_labels)).double()) > 0
    risks = torch.stack([CHANCES, 1 - CHANCES]) @ WEIGHTS
    return float((risks[guesses.long()] - risks.min()).mean())


def run(figure: Figure, repeats: int) -> dict[str, float]:
    torch.manual_seed(0)
    soft = [(torch.rand(size, 50 * repeats, 2) < CHANCES).double().mean(0) for size in SIZES]
    curves = {"hard": [excess(means.round()) for means in soft], "soft": [excess(means) for means in soft]}
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.semilogx(SIZES, curve, "o-", label=f"{name} pseudo-labels")
    axes.set(xlabel="Labeled points a task", ylabel="Excess 0-1 risk")
    axes.legend(frameon=False)
    return {f"{name}, excess risk at {SIZES[-1]} points": curve[-1] for name, curve in curves.items()}
