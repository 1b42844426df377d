"""Whether trade-offs meet floors and caps, at a confidence that allows for having looked at all of them."""

from collections.abc import Sequence
from typing import NamedTuple

from align_mol.core.estimates import Array, lower_bound

_MOST_PROMPTS = 10**6


class Floor(NamedTuple):
    rates: Array  # one for each prompt, from 0 to 1. For a cap, one less the rate
    level: float


def bounds(candidates: Sequence[Sequence[Floor]], confidence: float) -> list[list[float]]:
    """For each candidate, a lower bound on each of its rates.

    The error is split between the candidates, but not between the floors: for a candidate to pass wrongly, the bound
    on one given floor that it truly misses has to fail.
    """
    error = (1 - confidence) / len(candidates)
    return [[lower_bound(floor.rates, error) for floor in floors] for floors in candidates]


def prompts_needed(floors: Sequence[Floor], confidence: float, candidates: int) -> int | None:
    """About how many prompts would show these floors if the rates stayed as they are. None if no number would."""
    if any(floor.rates.mean() <= floor.level for floor in floors):
        return None
    times, prompts = 1.0, len(floors[0].rates)
    while any(lower_bound(floor.rates, (1 - confidence) / candidates, times) < floor.level for floor in floors):
        times *= 1.2
        if times * prompts > _MOST_PROMPTS:
            return None
    return round(times * prompts)
