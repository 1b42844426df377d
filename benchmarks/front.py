"""Time to five adapters for the example's two objectives, and the quality of each method's front."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import align_mol
from align_mol import Config
from align_mol.core.front import hypervolumes
from align_mol.core.tradeoffs import Weights, grid, label
from benchmarks import quality, trainers
from benchmarks.harness import Bench, markdown
from benchmarks.trainers import Dpo

EXAMPLE = Path(__file__).parents[1] / "data" / "config.yaml"
POINTS, CORNERS = grid(2, 5), grid(2, 2)
TUNED_AT = CORNERS[0]
SWEEP = {"learning_rate": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3), "beta": (0.025, 0.05, 0.1, 0.2), "pairs_per_step": (2, 4, 8)}

OURS, SEPARATE, TRL, SOUPS = (
    "align_mol, one training",
    "align_mol, five trainings",
    "TRL, five trainings",
    "TRL and soups",
)


def prepare(config: Config) -> dict[str, Any]:
    return align_mol.pseudo_label(config)


def front_config(bench: Bench) -> Config:
    """The example's 216 training prompts, with 100 more held out for tuning. The prompt sets are the test."""
    changes = [
        f"model={bench.model}",
        f"output_dir={bench.work / 'front'}",
        "max_prompts=316",
        "training.held_out=0.316",
    ]
    return align_mol.load_config(EXAMPLE, [*changes, "evaluation.samples=2"])


def folder_of(config: Config, method: Any, point: Weights | None = None) -> Path:
    folder = config.output_dir.with_name("adapters") / "".join(c if c.isalnum() else "_" for c in str(method))
    return folder if point is None else folder / label(point, config.names)


def _tune_trl(bench: Bench, config: Config) -> tuple[Dpo, dict[Dpo, float]]:
    """One setting at a time, on best against worst. The lean head trains the same adapter as TRL's own, sooner.

    Two pairs a prompt take twice as long, which would flatter our ratio, so they are tried but not raced.
    """
    trials: dict[Dpo, float] = {}

    def fit(settings: Dpo) -> float:
        bench.measure(trainers.trl, config, TUNED_AT, settings, folder_of(config, settings))
        trials[settings] = bench.measure(quality.fit, config, folder_of(config, settings, TUNED_AT), TUNED_AT)["fit"]
        return trials[settings]

    best = Dpo(1, 4, 1e-3, lean_head=True)
    for field, values in SWEEP.items():
        best = max((best._replace(**{field: value}) for value in values), key=fit)
    fit(best._replace(pairs_per_prompt=2, pairs_per_step=2 * best.pairs_per_step))
    return best, trials


def _race(bench: Bench, config: Config, stock: Dpo, lean: Dpo) -> dict[str, float]:
    """Seconds by method. Their trainings take turns, so that a slow spell of the machine hits them all."""
    ours, separate, theirs = [], [], {stock: {}, lean: {}}
    for turn, point in enumerate(POINTS):
        if turn % 2 == 0:
            ours.append(bench.measure(trainers.ours, config, POINTS, True, folder_of(config, OURS), turn=turn))
        separate.append(bench.measure(trainers.ours, config, [point], False, folder_of(config, SEPARATE)))
        for settings, each in theirs.items():
            each[point] = bench.measure(trainers.trl, config, point, settings, folder_of(config, settings), turn=1)
    corners = [folder_of(config, stock, corner) for corner in CORNERS]
    blending = bench.measure(trainers.soups, config, corners, POINTS, folder_of(config, SOUPS))

    def total(runs: Iterable[dict[str, float]]) -> float:
        return sum(found["seconds"] for found in runs)

    seconds = {OURS: total(ours) / len(ours), SEPARATE: total(separate)}
    for settings, suffix in (stock, ""), (lean, ", lean head"):
        seconds[TRL + suffix] = total(theirs[settings].values())
        seconds[SOUPS + suffix] = total([*(theirs[settings][corner] for corner in CORNERS), blending])
    return seconds


def run(bench: Bench) -> str:
    config = front_config(bench)
    bench.measure(prepare, config)
    lean, trials = _tune_trl(bench, config)
    stock = lean._replace(lean_head=False)
    seconds = _race(bench, config, stock, lean)

    base = bench.measure(quality.base_replies, config)
    methods = {OURS: OURS, SEPARATE: SEPARATE, TRL: stock, SOUPS: SOUPS}
    matched = []
    for point in POINTS:
        # At a corner the soup is TRL's adapter.
        adapters = {
            name: folder_of(config, m, point) for name, m in methods.items() if name != SOUPS or point not in CORNERS
        }
        found = bench.measure(quality.at_matched_kl, config, adapters)
        matched.append({SOUPS: found[TRL]} | found)
    wins = {name: np.stack([quality.wins(found[name], base) for found in matched]) for name in methods}
    return "\n\n".join([_times(seconds, wins), _points(matched, wins), _tuning(trials)])


def _times(seconds: dict[str, float], wins: dict[str, np.ndarray]) -> str:
    volumes = {name: hypervolumes(front) for name, front in wins.items()}
    rows = []
    for name, taken in seconds.items():
        row = [name, f"{taken:.0f}", "", "", ""]
        if name in volumes:
            row[3] = f"{volumes[name][0]:.3f}"
        if name != OURS:
            row[2] = f"{taken / seconds[OURS]:.1f}×"
        if name != OURS and name in volumes:
            row[4] = quality.share(volumes[OURS], volumes[name])
        rows.append(row)
    return markdown(
        ["Method", "Seconds", "One training is sooner by", "Hypervolume", "Ours as a share of it (95%)"], rows
    )


def _points(matched: list[dict[str, Any]], wins: dict[str, np.ndarray]) -> str:
    rows = [
        [f"{point[0]:g}"]
        + [
            "{:.2f} / {:.2f} at KL {:.1f}".format(*front[index].mean(0), matched[index][name]["kl"])
            for name, front in wins.items()
        ]
        for index, point in enumerate(POINTS)
    ]
    return "Win rates against the base, helpful / agreeable:\n\n" + markdown(["Weight on helpful", *wins], rows)


def _tuning(trials: dict[Dpo, float]) -> str:
    header = ["Pairs a prompt", "Pairs a step", "Learning rate", "β", "Excess risk removed"]
    rows = [[*(f"{value:g}" for value in settings[:4]), f"{fit:.1%}"] for settings, fit in trials.items()]
    return "TRL's tuning, for helpful alone:\n\n" + markdown(header, rows)
