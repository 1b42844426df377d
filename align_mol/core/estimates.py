"""Means over prompts and their uncertainty, by a Bayesian bootstrap: each draw gives the prompts random weights.

A plain bootstrap is too sure of itself on few prompts, and certain when they all agree. So the draws also weigh in a
made-up prompt at the extremes. On values of 0 and 1, `interval` is then Jeffreys' and `lower_bound` Clopper-Pearson's.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
RATE = 0.0, 1.0


def _means(values: ArrayLike, extremes: list[float], weight: float, draws: int, times: float = 1) -> Array:
    distinct, counts = np.unique(np.asarray(values, dtype=float), return_counts=True)
    points, shapes = np.r_[distinct, extremes], np.r_[times * counts, [weight] * len(extremes)]
    chance, part = np.random.default_rng(0), max(2**20 // len(points), 1)
    return np.concatenate(
        [chance.dirichlet(shapes, min(part, draws - done)) @ points for done in range(0, draws, part)]
    )


def interval(values: ArrayLike, bounds: tuple[float, float] | None = None) -> dict[str, float | None]:
    """The mean of one value a prompt, its 95% interval and half that interval's width. `bounds` limit the values."""
    array = np.asarray(values, dtype=float)
    mean = float(array.mean())
    if len(array) == 1 and not bounds:
        return {"mean": mean, "low": None, "high": None, "margin": None}
    low, high = np.quantile(_means(array, list(bounds or (array.min(), array.max())), 0.5, 2000), [0.025, 0.975])
    if not bounds:
        # The extremes come from the sample too, so widen as Student's t does. This is its expansion in 1 / n.
        widen = (1 + 1.21 / (len(array) - 1) + 1.44 / (len(array) - 1) ** 2) * np.sqrt(len(array) / (len(array) - 1))
        low, high = (mean + widen * (end - mean) * (np.ptp(array) > 0) for end in (low, high))
    bottom, top = min(float(low), mean), max(float(high), mean)
    return {"mean": mean, "low": bottom, "high": top, "margin": (top - bottom) / 2}


def lower_bound(rates: ArrayLike, error: float, times: float = 1) -> float:
    """A number that the true mean of values from 0 to 1 lies below with a chance of at most `error` (Gaffke's bound).

    With `times`, what the bound would be on that many times as many prompts with the same values.
    """
    draws = int(np.clip(200 / error, 4000, 500_000))
    return float(np.quantile(_means(rates, [0.0], 1.0, draws, times), error, method="lower"))


def upper_bound(rates: ArrayLike, error: float) -> float:
    return 1 - lower_bound(1 - np.asarray(rates, dtype=float), error)


def _signs(scores: ArrayLike, baseline: ArrayLike) -> Array:
    return np.sign(np.asarray(scores, dtype=float)[..., :, None] - np.asarray(baseline, dtype=float)[..., None, :])


def win_rates(scores: ArrayLike, baseline: ArrayLike) -> Array:
    """For each prompt, how often one of its scores [..., P, N] beats one of the baseline's. A tie counts half."""
    return (_signs(scores, baseline).mean((-2, -1)) + 1) / 2


def wins_on_all(scores: ArrayLike, baseline: ArrayLike) -> Array:
    """For each prompt, how often one of its replies beats one of the baseline's on every objective, from [K, P, N]."""
    return (_signs(scores, baseline) > 0).all(0).mean((-2, -1))
