"""Trade-off weights: points on the simplex, their names, and those that training visits."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

from align_mol.errors import AlignMolError, suggest

Weights = tuple[float, ...]  # one per objective, in the config's order; they sum to 1
BASE = "base"  # what the model with no adapter is called among the trade-offs


def parse(text: str) -> dict[str, float]:
    """Numbers by objective, from text such as `helpful=0.7,agreeable=0.3`."""
    try:
        pairs = [(name.strip(), float(value)) for name, value in (part.split("=") for part in text.split(","))]
    except ValueError:
        raise AlignMolError(f"Cannot read the numbers '{text}'. Write them as helpful=0.7,agreeable=0.3.") from None
    if len(dict(pairs)) < len(pairs):
        raise AlignMolError(f"'{text}' names an objective twice.")
    return dict(pairs)


def normalize(weights: Mapping[str, float], objectives: Sequence[str]) -> Weights:
    """Named weights as a point on the simplex. An objective that is left out gets 0."""
    for name, weight in weights.items():
        if name not in objectives:
            raise AlignMolError(f"There is no objective '{name}'. {suggest(name, objectives)}")
        if not 0 <= weight < math.inf:
            raise AlignMolError(f"The weight of '{name}' is {weight}. Use a finite number, 0 or more.")
    total = sum(weights.values())
    if total == 0:
        raise AlignMolError("At least one weight must be above 0.")
    return tuple(weights.get(name, 0.0) / total for name in objectives)


def grid(objectives: int, points: int) -> list[Weights]:
    """The even grid on the simplex with `points` points along each edge, from the first objective's corner on."""
    slots = points + objectives - 2
    cuts = ((-1, *bars, slots) for bars in combinations(range(slots), objectives - 1))
    return [tuple((right - left - 1) / (points - 1) for left, right in pairwise(cut)) for cut in cuts][::-1]


def label(weights: Weights, objectives: Sequence[str]) -> str:
    """The name of a trade-off and of its adapter's folder, such as `helpful-0.7_agreeable-0.3`."""
    return "_".join(f"{name}-{round(weight, 4):g}" for name, weight in zip(objectives, weights, strict=True))


def anchors(objectives: int) -> list[Weights]:
    """The weights that a conditioned adapter is trained at: every corner, and then the centre."""
    return grid(objectives, 2) + [(1 / objectives,) * objectives] * (objectives > 1)


def blend(weights: Sequence[float]) -> Weights:
    """The shares of the corners and the centre whose mean is `weights`, with as much of the centre as can be."""
    least = min(weights)
    return (*(weight - least for weight in weights), len(weights) * least)
