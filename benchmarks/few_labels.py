"""What the pool buys on TruthfulQA: the test log-loss of each method's implicit reward, by the number of labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import softplus

import align_mol
from align_mol import Config
from align_mol.config import Reward
from align_mol.core.tradeoffs import Weights
from align_mol.data.labels import read_labels
from align_mol.storage import fingerprint
from benchmarks import learners, truthfulqa
from benchmarks.harness import Bench, markdown
from benchmarks.truthfulqa import OBJECTIVES, Split, accuracy, best_scale, log_loss, margins

OURS, ERM = "align_mol", "ERM-MOL"
LABELS = {"data": "labels", "max_kl": None}
ON_LABELS = [LABELS | own for own in ({"passes": 2}, {"passes": 3, "prompts_per_step": 8}, {"passes": 2, "beta": 0.3})]
ON_POOL: list[dict[str, Any]] = [{}, {"passes": 1}, {"beta": 0.3, "prompts_per_step": 2}]
# Each method's learner, and the three settings of `training` that it chooses among on the validation split.
METHODS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    OURS: ("as_configured", ON_POOL),
    ERM: ("as_configured", ON_LABELS),
    "Hard pseudo-labels": ("hard", ON_POOL),
    "Rewarded Soups": ("soups", ON_LABELS),
    "MODPO": ("modpo", ON_LABELS),
}
PROBES = "The probes, mixed (no policy)"
DRAWS = range(3)
PAIRS = {OURS: (32, 128, 512), ERM: (32, 128, 512, 1280)}


@dataclass(frozen=True)
class Trial:
    learner: str
    training: dict[str, Any]
    pairs: int = 128
    draw: int = 0
    weights: Weights = (0.8, 0.2)
    prompts: int | None = None
    as_pairs: bool = False  # the same labels as chosen and rejected, which hides that they are yes and no


class Study:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.folder = bench, bench.data / "truthfulqa"
        self.pool = truthfulqa.write_pool(self.folder, bench.work / "truthfulqa-pool.jsonl")
        validation, test = (Split.read(self.folder, name) for name in ("validation", "test"))
        self.validation, self.test = validation.pairs(), test.pairs()
        self.test_without_refusals = test.pairs(truthfulqa.stock_refusals(self.folder))

    def _objective(self, trial: Trial, name: str) -> dict[str, Any]:
        ratings = {"labels": self.folder / "train.jsonl", "column": name, "max_labels": trial.pairs}
        if not trial.as_pairs:
            return ratings
        pairs = read_labels(ratings["labels"], Reward(**ratings), trial.draw, trial.pairs).pairs
        return {"labels": [{"prompt": pair.prompt, "chosen": pair.first, "rejected": pair.second} for pair in pairs]}

    def config(self, trial: Trial) -> Config:
        settings = {
            "model": self.bench.model,
            "output_dir": self.bench.work / "few-labels",
            "objectives": {name: self._objective(trial, name) for name in OBJECTIVES},
            "prompts": self.pool,
            "max_prompts": trial.prompts,
            "seed": trial.draw,
            "sampling": {"max_new_tokens": 64},
            "training": trial.training,
        }
        return align_mol.load_config(settings)

    def scores(self, trial: Trial, split: str) -> Tensor:
        """The implicit reward, up to a scale: log π − log π_base."""
        measure, config = self.bench.measure, self.config(trial)
        adapter = self.bench.work / "adapters" / f"few-labels-{fingerprint(repr(trial))}"
        found = measure(learners.learn, config, trial.learner, trial.weights, adapter, self.folder)
        if split != "validation":
            found = measure(learners.log_probs, config, adapter, self.folder, split)
        base = measure(learners.log_probs, self.config(Trial("", {})), None, self.folder, split)
        return torch.tensor(found["values"]) - torch.tensor(base["values"])

    def validation_loss(self, trial: Trial) -> float:
        found = margins(self.scores(trial, "validation"), self.validation)
        return log_loss(found, trial.weights, best_scale(found, trial.weights))

    def result(self, trial: Trial) -> dict[str, Any]:
        return self.figures(self.scores(trial, "validation"), self.scores(trial, "test"), trial.weights)

    def figures(self, validation: Tensor, test: Tensor, weights: Weights) -> dict[str, Any]:
        """On the test split, at the scale that is best on the validation split."""
        scale = best_scale(margins(validation, self.validation), weights)
        whole, without = (margins(test, pairs) for pairs in (self.test, self.test_without_refusals))
        return {
            "log_loss": log_loss(whole, weights, scale),
            "cells": [
                f"{figure:.3f}"
                for found in (whole, without)
                for figure in (log_loss(found, weights, scale), accuracy(found, weights))
            ],
            "resampled": self._resampled([softplus(-scale * each) for each in whole], weights),
        }

    def _resampled(self, losses: list[Tensor], weights: Weights) -> np.ndarray:
        """The log-loss on 2,000 bootstrap draws of the questions, the same draws for every method."""
        questions = 1 + max(int(pairs[:, 2].max()) for pairs in self.test)
        counts = np.random.default_rng(0).multinomial(questions, np.full(questions, 1 / questions), 2000)
        total = np.zeros(len(counts))
        for weight, pairs, each in zip(weights, self.test, losses, strict=True):
            sums, sizes = (np.bincount(pairs[:, 2], values, questions) for values in (each, None))
            total += weight * (counts @ sums) / (counts @ sizes)
        return total

    def small_models(self, trial: Trial) -> dict[str, dict[str, Any]]:
        found = [
            self.bench.measure(learners.small_models, self.config(trial), trial.weights, self.folder, split)
            for split in ("validation", "test")
        ]
        probes, lengths = ([torch.tensor(split[key]) for split in found] for key in ("probes", "length"))
        sign = min((1, -1), key=lambda s: log_loss(margins(s * lengths[0], self.validation), trial.weights, 0.01))
        return {
            PROBES: self.figures(*probes, trial.weights),
            "Length only": self.figures(*(sign * each for each in lengths), trial.weights),
        }


def _describe(training: dict[str, Any]) -> str:
    shown = [f"`{key}: {value}`" for key, value in training.items() if (key, value) not in LABELS.items()]
    return ", ".join(shown) or "defaults"


def run(bench: Bench) -> str:
    study, rows, best = Study(bench), [], {}
    default = Trial(METHODS[OURS][0], {})
    for name, (learner, settings) in METHODS.items():
        trials = [Trial(learner, training) for training in settings]
        best[name] = min(trials, key=study.validation_loss)
        for trial in trials:
            cells = study.result(trial)["cells"] if trial in (best[name], default) else [""] * 4
            rows.append([name, _describe(trial.training), f"{study.validation_loss(trial):.3f}", *cells])
    rows += [[name, "", "", *found["cells"]] for name, found in study.small_models(default).items()]
    header = ["Method", "Settings", "Validation log-loss", "Test log-loss", "Accuracy"]
    methods = markdown([*header, "Log-loss, no refusals", "Accuracy, no refusals"], rows)

    return f"{methods}\n\n{_grid(study, {OURS: default, ERM: best[ERM]})}"


def _grid(study: Study, sides: dict[str, Trial]) -> str:
    draws = {name: [study.result(replace(t, draw=draw)) for draw in DRAWS] for name, t in sides.items()}

    rows = [[f"128 pairs, draw {draw + 1}", *_versus([draws[OURS][draw]], [draws[ERM][draw]])] for draw in DRAWS]
    rows.append(["128 pairs, mean of the draws", *_versus(draws[OURS], draws[ERM])])
    changes = {"λ = (0.5, 0.5)": {"weights": (0.5, 0.5)}, "32 pairs": {"pairs": 32}, "512 pairs": {"pairs": 512}}
    for title, change in changes.items():
        rows.append([title, *_versus(*([study.result(replace(sides[name], **change))] for name in (OURS, ERM)))])
    curves = {name: {n: study.result(replace(sides[name], pairs=n))["log_loss"] for n in PAIRS[name]} for name in sides}
    rows += [[f"{n:,} pairs", "", f"{loss:.3f}", ""] for n, loss in curves[ERM].items() if n not in PAIRS[OURS]]
    quarter = replace(sides[OURS], prompts=len(study.pool.read_text(encoding="utf-8").splitlines()) // 4)
    rows.append(["A quarter of the pool", *_versus([study.result(quarter)], draws[ERM][:1])])
    ours = [replace(sides[OURS], draw=draw) for draw in DRAWS]
    variants = {
        "With one pass": [study.result(replace(trial, training={"passes": 1})) for trial in ours],
        "With the labels given as pairs": [study.result(replace(trial, as_pairs=True)) for trial in ours],
        PROBES: [study.small_models(trial)[PROBES] for trial in ours],
    }
    rows += [[f"{title}, mean of the draws", *_versus(found, draws[ERM])] for title, found in variants.items()]
    spread = {name: [found["log_loss"] for found in results] for name, results in draws.items()}
    curves = {name: curve | {128: fmean(spread[name])} for name, curve in curves.items()}
    _plot(curves, spread, study.bench.work / "label-efficiency.png")
    means = {"By default": draws[OURS]} | variants
    factors = [[title, _factor(curves[ERM], fmean(r["log_loss"] for r in found))] for title, found in means.items()]
    return "\n\n".join(
        [
            markdown(["Test log-loss", OURS, f"{ERM}, tuned", "Difference (95%)"], rows),
            markdown(["Our 128 pairs", f"{ERM} needs this many times as many"], factors),
        ]
    )


def _versus(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> list[str]:
    first, second = (fmean(found["log_loss"] for found in side) for side in (ours, theirs))
    gaps = np.mean([a["resampled"] - b["resampled"] for a, b in zip(ours, theirs, strict=True)], 0)
    low, high = np.quantile(gaps, [0.025, 0.975])
    return [f"{first:.3f}", f"{second:.3f}", f"{first - second:+.3f} ({low:+.3f} to {high:+.3f})"]


def _factor(curve: dict[int, float], ours: float) -> str:
    """Where ERM-MOL's curve, straight between its points on a log axis, comes down to ours at 128 pairs."""
    pairs, losses = np.array(list(curve.items())).T
    found = np.exp(np.interp(-ours, -np.minimum.accumulate(losses), np.log(pairs))) / 128
    return f"{'more than ' if ours < losses.min() else ''}{found:.1f}"


def _plot(curves: dict[str, dict[int, float]], spread: dict[str, list[float]], out: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    titles = {OURS: "align_mol, default settings", ERM: "λ-weighted DPO on the labels, tuned"}
    for name, curve in curves.items():
        (line,) = axes.plot(list(curve), list(curve.values()), "o-", label=titles[name])
        axes.plot([128] * len(spread[name]), spread[name], "_", color=line.get_color(), markersize=12)
    axes.axhline(np.log(2), color="grey", linestyle=":", label="chance")
    axes.set(xscale="log", xlabel="Labeled pairs an objective", ylabel="Test log-loss (lower is better)")
    axes.set_xticks(PAIRS[ERM], map(str, PAIRS[ERM]))
    axes.minorticks_off()
    axes.set_title("TruthfulQA, truthful 0.8 and informative 0.2")
    axes.legend(frameon=False, loc="upper right", bbox_to_anchor=(1, 0.93))
    figure.savefig(out, dpi=130)
