"""Regression on [0, 1]. Each target is a constant, but the densities wiggle, and so does the best trade-off."""

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import lsq_linear

from align_mol.core.divergences import squared
from align_mol.core.scalarization import scalarize

X = np.linspace(0, 1, 200)
DENSITIES = np.stack([1 + 0.7 * np.sin(20 * X), 1 - 0.7 * np.sin(20 * X)])
DENSITIES /= DENSITIES.sum(1, keepdims=True)
TARGETS = np.array([[0.0], [1.0]])
NOISE = 0.5
L_H, L_G = 0.2, 10.0
SIZES = 2 ** np.arange(5, 12)
STEPS = np.tril(np.ones((len(X), len(X))))  # a function is its first value and its increments


def fit(mass: np.ndarray, sums: np.ndarray, lipschitz: float) -> np.ndarray:
    """Least squares over Lipschitz functions, given the weight and the weighted sum of the labels at each point."""
    seen = np.flatnonzero(mass)
    root, limit = np.sqrt(mass[seen]), np.r_[np.inf, lipschitz * np.diff(X[seen])]
    steps = STEPS[: len(seen), : len(seen)]
    solution = lsq_linear(root[:, None] * steps, sums[seen] / root, (-limit, limit), "bvls")
    return np.interp(X, X[seen], steps @ solution.x)


def excess(function: np.ndarray) -> float:
    def risk(g: np.ndarray) -> float:
        losses = 8 * squared(torch.tensor(TARGETS), torch.tensor(g)) * torch.tensor(DENSITIES)
        return float(scalarize("linear", torch.tensor([0.5, 0.5]), losses.sum(1)))

    return risk(function) - risk((DENSITIES * TARGETS).sum(0) / DENSITIES.sum(0))


def trial(size: int, seed: int) -> list[float]:
    """ERM-MOL on `size` labels; PL-MOL on them and an endless pool; PL-MOL on endless labels and a pool of `size`."""
    chance = np.random.default_rng([size, seed])
    counts = chance.multinomial(size, DENSITIES)
    sums = counts * TARGETS + NOISE * np.sqrt(counts) * chance.normal(size=counts.shape)
    small = np.stack([fit(count, total, L_H) for count, total in zip(counts, sums, strict=True)])
    problems = (counts, sums), (DENSITIES, DENSITIES * small), (counts, counts * TARGETS)
    return [excess(fit(mass.sum(0), totals.sum(0), L_G)) for mass, totals in problems]


def run(figure: Figure, repeats: int) -> dict[str, float]:
    labeled, unlabeled = figure.subplots(1, 2, sharey=True)
    curves = np.array([np.mean([trial(size, seed) for seed in range(repeats)], 0) for size in SIZES]).T
    found = {"ERM-MOL's excess risk over PL-MOL's": float(np.mean(curves[0] / curves[1]))}
    names = "ERM-MOL", "PL-MOL, endless pool", "PL-MOL, endless labels"
    for axes, name, curve in zip((labeled, labeled, unlabeled), names, curves, strict=True):
        found[f"{name}, power"] = power = np.polyfit(np.log(SIZES), np.log(curve), 1)[0]
        axes.loglog(SIZES, curve, "o-", label=f"{name}: power {power:.2f}")
        axes.loglog(SIZES, curve[-1] * (SIZES / SIZES[-1]) ** (-2 / 3), "k:")
        axes.legend(frameon=False)
    labeled.set(xlabel="Labeled points a task", ylabel="Excess risk (dotted: power −2/3)")
    unlabeled.set(xlabel="Unlabeled points a task")
    return found
