"""Two sparse linear regressions whose inputs have different covariances, so that their trade-offs are not sparse."""

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import Lasso, LinearRegression

from align_mol.core.divergences import squared

DIMENSIONS, LABELED, UNLABELED, NOISE = 100, 20, 200, 0.2
PENALTIES = 0.3, 0.1, 0.03, 0.01
TWO_STAGES, DIRECT = "Two stages", "l1 penalty on the weighted loss"


def true_risks(method: str, seed: int, penalty: float, shares: np.ndarray) -> np.ndarray:
    """[shares, tasks], above the noise."""
    chance = np.random.default_rng(seed)
    roots = chance.normal(size=(2, DIMENSIONS, DIMENSIONS)) / np.sqrt(DIMENSIONS)
    truths = np.eye(DIMENSIONS)[:2]
    inputs = chance.normal(size=(2, LABELED, DIMENSIONS)) @ roots
    labels = np.einsum("knd,kd->kn", inputs, truths) + NOISE * chance.normal(size=(2, LABELED))
    model = Lasso(penalty, fit_intercept=False, max_iter=100_000)
    if method == TWO_STAGES:
        pool = chance.normal(size=(2, UNLABELED, DIMENSIONS)) @ roots
        labels = np.stack([model.fit(x, y).predict(more) for x, y, more in zip(inputs, labels, pool, strict=True)])
        inputs, model = pool, LinearRegression(fit_intercept=False)
    fits = [
        model.fit(np.vstack(inputs), labels.ravel(), np.repeat([s, 1 - s], labels.shape[1])).coef_.copy()
        for s in shares
    ]
    # Inputs are standard normals times a root, so a risk is the squared distance between two images under it.
    targets, predictions = np.einsum("kid,kd->ki", roots, truths), np.einsum("kid,sd->ski", roots, np.array(fits))
    return 8 * squared(torch.tensor(targets), torch.tensor(predictions)).sum(2).numpy()


def run(figure: Figure, repeats: int) -> dict[str, float]:
    axes, shares, found = figure.subplots(), np.linspace(0, 1, 11), {}
    for method in DIRECT, TWO_STAGES:
        # Each method's penalty is tuned on draws of its own.
        tuning = {p: sum(true_risks(method, 1000 + n, p, shares[5:6]).sum() for n in range(5)) for p in PENALTIES}
        penalty = min(tuning, key=tuning.__getitem__)
        mean = np.mean([true_risks(method, seed, penalty, shares) for seed in range(repeats)], 0)
        axes.plot(*mean.T, ".-", label=method)
        found[f"{method}, risk at equal weights"] = mean[5].mean()
    axes.set(xlabel="Excess risk, task 1", ylabel="Excess risk, task 2")
    axes.legend(frameon=False)
    return found
