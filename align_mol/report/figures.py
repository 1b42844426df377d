"""From the rows of `evaluation/` to the figures in results.json. M counts adapters, P prompts and N replies to each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from align_mol.config import Config
from align_mol.core import front
from align_mol.core.estimates import RATE, Array, interval, upper_bound, win_rates, wins_on_all
from align_mol.core.tradeoffs import BASE
from align_mol.storage import Row

ALL = "all sets"

ByTradeoff = dict[str, list[Row]]  # the same prompts in the same order for each


def by_set(rows: Sequence[Row]) -> dict[str, ByTradeoff]:
    """If there are several prompt sets, their union comes last."""
    sets: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    several = len({row["prompt_set"] for row in rows}) > 1
    for title, row in [(row["prompt_set"], row) for row in rows] + [(ALL, row) for row in rows if several]:
        sets[title][row["tradeoff"]][row["key"]] = row
    return {title: {name: list(some.values()) for name, some in found.items()} for title, found in sets.items()}


def upward(rows: Sequence[Row], judging: dict[str, Any]) -> Array:
    """Scores [K, P, N], turned so that higher is better."""
    return np.array(
        [judge["direction"] * np.array([row["scores"][name] for row in rows]) for name, judge in judging.items()]
    )


def violations(rows: Sequence[Row]) -> dict[str, Array]:
    return {name: np.mean([row["violations"][name] for row in rows], 1) for name in rows[0].get("violations", ())}


def loops(text: str) -> bool:
    """Whether any run of five words comes three times."""
    words = re.findall(r"\w+", text.lower())
    return max(Counter(tuple(words[i : i + 5]) for i in range(len(words) - 4)).values(), default=0) >= 3


def summarize(config: Config, judges: dict[str, Any], adapters: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    trainers = [objective.scorer(config.model) for objective in config.objectives.values()]
    judging = {
        name: {
            **judges.get(key, {}),
            "kind": config.rewards[key].kind,
            "direction": config.rewards[key].direction,
            "independent": config.rewards[key].scorer(config.model) not in trainers,
        }
        for name, key in config.judges.items()
    }
    sets = by_set(rows)
    return {
        "evaluation": {
            title: {name: _tradeoff(some, found[BASE], judging) for name, some in found.items()}
            for title, found in sets.items()
        },
        "fronts": {title: _front(found, adapters["tradeoffs"], judging) for title, found in sets.items()},
        "judging": judging,
        "judges": _caveat(config, judging),
    }


def _caveat(config: Config, judging: dict[str, Any]) -> str:
    own = [name for name, judge in judging.items() if not judge["independent"]]
    parts = [f"the scores of {', '.join(own)}"] if own else []
    if vetoes := [name for name, key in config.vetoes.items() if key == name and name not in own]:
        parts.append(f"the veto rates of {', '.join(vetoes)}")
    if not parts:
        return "The judges are separate from the reward models that made the pseudo-labels."
    return f"For {' and '.join(parts)}, the reward models that made the pseudo-labels are not independent judges."


def _tradeoff(rows: list[Row], base_rows: list[Row], judging: dict[str, Any]) -> dict[str, Any]:
    ours, base = upward(rows, judging), upward(base_rows, judging)
    bounds = None if rows is base_rows else RATE  # the base against itself is one half exactly
    return {
        "prompts": len(rows),
        "scores": {name: interval(np.mean([row["scores"][name] for row in rows], 1)) for name in judging},
        "win_rates": {
            name: interval(rates, bounds) for name, rates in zip(judging, win_rates(ours, base), strict=True)
        },
        "wins_on_all": interval(wins_on_all(ours, base), RATE),
        "violations": {
            name: {"mean": float(rates.mean()), "at_most": upper_bound(rates, 0.05)}
            for name, rates in violations(rows).items()
        },
        "kl": interval(np.mean([row["kl"] for row in rows], 1)),
        "tokens": float(np.mean([row["tokens"] for row in rows])),
        "share_cut": float(np.mean([row["cut"] for row in rows])),
        "share_looping": float(np.mean([loops(reply) for row in rows for reply in row["replies"]])),
    }


def _front(found: ByTradeoff, tradeoffs: dict[str, Any], judging: dict[str, Any]) -> dict[str, Any]:
    """Any adapter, and the base, can dominate. The hypervolume and the order are those of the run's own."""
    base = upward(found[BASE], judging)
    wins = {name: win_rates(upward(rows, judging), base).T for name, rows in found.items()}
    own, weights = np.array([wins[name] for name in tradeoffs]), np.array([t["weights"] for t in tradeoffs.values()])
    volume, *draws = front.hypervolumes(own).tolist()
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    beaten = front.dominated(np.array([rates.mean(0) for rates in wins.values()]))
    return {
        "hypervolume": {"mean": volume, "low": low, "high": high, "reference": [0.0] * len(judging)},
        "dominated": [name for name, flag in zip(wins, beaten, strict=True) if flag and name != BASE],
        "order": {
            name: dict(zip(("in_order", "pairs"), front.order(weights, own.mean(1), index), strict=True))
            for index, name in enumerate(judging)
        },
    }
