"""`pick`: the best of a run's evaluated trade-offs among those that meet floors and caps."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from align_mol.core import front, requirements
from align_mol.core.estimates import upper_bound, win_rates
from align_mol.core.requirements import Floor
from align_mol.core.tradeoffs import BASE
from align_mol.errors import AlignMolError, NoTradeoffError, suggest
from align_mol.report import cards, figures
from align_mol.run_folder import RunFolder

RULES = {"worst-case": front.best_worst_case, "knee": front.knee}


def pick(
    run: str | Path,
    maximize: str | None = None,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    rule: str | None = None,
    confidence: float = 0.95,
    prompt_set: str | None = None,
) -> dict[str, Any]:
    """The trade-off with the highest win rate on `maximize`, or the one that `rule` chooses.

    `at_least` bounds win rates against the base and `at_most` veto rates. The chance of picking a trade-off that truly
    misses one is at most 1 − `confidence`.
    """
    folder, at_least, at_most = RunFolder.at(run), dict(at_least or {}), dict(at_most or {})
    results, sets = folder.evaluated(), figures.by_set(folder.replies())
    if not sets:
        raise AlignMolError("This run has no prompt sets. Add one with `align-mol evaluate RUN --prompts FILE`.")
    title, judging, tradeoffs = prompt_set or list(sets)[-1], results["judging"], results["adapters"]["tradeoffs"]
    _known("prompt set", [title], sets)
    _known("objective", [*at_least, *at_most, *filter(None, [maximize])], judging)
    _known("veto on", at_most, figures.violations(sets[title][BASE]))
    _known("rule", filter(None, [rule]), RULES)
    if bool(maximize) == bool(rule):
        raise AlignMolError("Say what is best: one of --maximize OBJECTIVE, --rule worst-case and --rule knee.")
    if not 0.5 <= confidence <= 0.999 or not all(0 <= level <= 1 for level in (*at_least.values(), *at_most.values())):
        raise AlignMolError("Floors and caps are shares from 0 to 1, and the confidence lies from 0.5 to 0.999.")

    names, base = list(tradeoffs), figures.upward(sets[title][BASE], judging)
    wins = [dict(zip(judging, win_rates(figures.upward(sets[title][n], judging), base), strict=True)) for n in names]
    floors = [
        [Floor(rates[objective], level) for objective, level in at_least.items()]
        + [
            Floor(1 - figures.violations(sets[title][name])[objective], 1 - level)
            for objective, level in at_most.items()
        ]
        for name, rates in zip(names, wins, strict=True)
    ]
    bounds = requirements.bounds(floors, confidence)
    slack = [
        min((b - f.level for b, f in zip(*own, strict=True)), default=0) for own in zip(bounds, floors, strict=True)
    ]

    def evidence(index: int) -> list[str]:
        parts = list(zip(floors[index], bounds[index], strict=True))
        return [
            f"{objective} wins {floor.rates.mean():.3f}, surely {bound:.3f} or more (floor {floor.level:g})"
            for objective, (floor, bound) in zip(at_least, parts, strict=False)
        ] + [
            f"{objective} is vetoed in {1 - floor.rates.mean():.3f}, surely {1 - bound:.3f} or less (cap {cap:g})"
            for (objective, cap), (floor, bound) in zip(at_most.items(), parts[len(at_least) :], strict=True)
        ]

    if not (passed := [index for index, room in enumerate(slack) if room >= 0]):
        closest = int(np.argmax(slack))
        raise NoTradeoffError(
            f"No trade-off meets that with {confidence:.1%} confidence on {base.shape[1]} prompts. The closest is "
            f"{names[closest]}: {'; '.join(evidence(closest))}. {_outlook(floors[closest], confidence, len(names))} "
            f"{results['judges']}"
        )
    points = np.array([[rates.mean() for rates in wins[index].values()] for index in passed])
    if maximize:
        column = list(judging).index(maximize)
        best = max(range(len(points)), key=lambda row: (points[row, column], points[row].sum()))
    else:
        best = RULES[str(rule)](points)
    name = names[passed[best]]
    return {
        "tradeoff": name,
        "weights": cards.named(results["adapters"], tradeoffs[name]["weights"]),
        "adapter": str(folder.adapters / name),
        "win_rates": dict(zip(judging, points[best].tolist(), strict=True)),
        "evidence": evidence(passed[best]),
        "qualified": [names[index] for index in passed],
        "prompt_set": title,
        "confidence": confidence,
        "judges": results["judges"],
    }


def _known(kind: str, names: Iterable[str], known: Mapping[str, Any]) -> None:
    for name in names:
        if name not in known:
            raise AlignMolError(f"This run has no {kind} '{name}'. {suggest(name, known) if known else ''}".strip())


def _outlook(floors: list[Floor], confidence: float, candidates: int) -> str:
    if needed := requirements.prompts_needed(floors, confidence, candidates):
        return f"More prompts could settle it: about {needed:,} in all, if the rates hold."
    if any(upper_bound(floor.rates, 1 - confidence) < floor.level for floor in floors):
        return "More prompts would not help: it surely falls short."
    return "More prompts are unlikely to help, though it is not yet ruled out."
