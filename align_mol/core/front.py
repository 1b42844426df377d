"""A set of trade-offs as points [M, K] of win rates against the base, and the rules for choosing among them."""

import moocore
import numpy as np

from align_mol.core.estimates import Array


def dominated(points: Array) -> list[bool]:
    """Whether another point is as good on every objective and better on one."""
    return [bool(((points >= point).all(1) & (points > point).any(1)).any()) for point in points]


def hypervolumes(wins: Array, draws: int = 1000) -> Array:
    """From the origin, of win rates [M, P, K]: on the prompts, then on each bootstrap draw of them.

    The draws depend only on the number of prompts, so two fronts can be compared draw by draw.
    """
    prompts, chance = wins.shape[1], np.random.default_rng(0)
    counts = np.r_[np.ones((1, prompts)), chance.multinomial(prompts, np.full(prompts, 1 / prompts), draws)]
    fronts = np.tensordot(counts / prompts, wins, (1, 1))
    return np.array([moocore.hypervolume(front, ref=np.zeros(wins.shape[2]), maximise=True) for front in fronts])


def order(weights: Array, points: Array, objective: int) -> tuple[int, int]:
    """Of the pairs in which weight moves to this objective alone: how many score higher on it, and out of how many."""
    change = weights[:, None] - weights[None]
    moves = (change[..., objective] > 1e-9) & (np.delete(change, objective, 2) <= 1e-9).all(2)
    return int((points[:, None, objective] > points[None, :, objective])[moves].sum()), int(moves.sum())


def best_worst_case(points: Array) -> int:
    return max(range(len(points)), key=lambda index: sorted(points[index]))


def knee(points: Array) -> int:
    """The point that bulges furthest towards the ideal, with each objective scaled to its range on the front."""
    front = np.flatnonzero(~np.array(dominated(points)))
    scaled = (points[front] - points[front].min(0)) / np.ptp(points[front], axis=0).clip(1e-12)
    return int(front[max(range(len(front)), key=lambda i: (round(scaled[i].sum(), 9), scaled[i].min()))])
