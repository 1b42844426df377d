"""The front, the calibration of the reward models and the training curves."""

import io
import math
from itertools import combinations
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from align_mol.core.tradeoffs import BASE

_PANEL = 4.4, 3.8  # inches
_MOST_LABELS = 16

Pair = tuple[str, str | None]  # the objectives on the two axes; a lone objective is set against KL


def pairs(results: dict[str, Any]) -> list[Pair]:
    names = results["adapters"]["objectives"]
    return [*combinations(names, 2)] or [(names[0], None)]


def draw_front(axes: Axes, results: dict[str, Any], title: str, pair: Pair, ring_id: str | None = None) -> None:
    """With `ring_id`, each adapter gets a ring whose id ends in its number, for the page to show or hide."""
    figures, tradeoffs = results["evaluation"][title], results["adapters"]["tradeoffs"]
    for number, (name, found) in enumerate(figures.items(), -1):
        x, y = (found["win_rates"][objective] if objective else found["kl"] for objective in pair)
        xerr, yerr = [[[e["mean"] - e["low"]], [e["high"] - e["mean"]]] if e["margin"] else None for e in (x, y)]
        colour, marker = ("C0", "o") if name in tradeoffs else ("grey", "s") if name == BASE else ("C1", "D")
        face = "white" if name in results["fronts"][title]["dominated"] else colour
        axes.errorbar(x["mean"], y["mean"], yerr, xerr, marker=marker, color=colour, mfc=face, elinewidth=0.7)
        if name not in tradeoffs or len(tradeoffs) <= _MOST_LABELS:
            text = "/".join(f"{w:.2g}" for w in tradeoffs[name]["weights"]) if name in tradeoffs else name
            axes.annotate(text, (x["mean"], y["mean"]), (4, 4), textcoords="offset points", fontsize=8)
        if ring_id and name != BASE:
            axes.plot(x["mean"], y["mean"], "o", markersize=15, mfc="none", mec="C3", mew=2, gid=f"{ring_id}-{number}")
    axes.set(xlabel=f"Win rate on {pair[0]}", ylabel=f"Win rate on {pair[1]}" if pair[1] else "KL from the base")
    axes.margins(0.08)
    axes.grid(alpha=0.25)


def draw_calibration(axes: Axes, name: str, summary: dict[str, Any]) -> None:
    axes.plot([0.5, 1], [0.5, 1], ":", color="grey")
    for part, label in ("held_out", "held-out pairs"), ("test", "test_labels"):
        if bins := summary.get(part, {}).get("reliability"):
            x, y, counts = np.array([[b["confidence"], b["right"], b["pairs"]] for b in bins]).T
            axes.scatter(x, y, 15 + 200 * counts / counts.sum(), label=label, clip_on=False)
    axes.set(title=name, xlabel="Confidence", ylabel="Share ranked rightly", xlim=(0.48, 1.02), ylim=(0, 1.04))
    axes.legend(frameon=False, loc="lower right", markerscale=0.6)


def draw_training(axes: Axes, trainings: dict[str, Any]) -> None:
    for training in trainings.values():
        losses = np.array(training["losses"])
        parts = np.array_split(np.arange(len(losses)), min(math.ceil(len(losses) / 8), 100))
        axes.plot([part.mean() + 1 for part in parts], [losses[part].mean() for part in parts], ".-")
    axes.set(xlabel="Step", ylabel="Training loss, smoothed", ylim=(0, None))


def svg(draw: Any, *arguments: Any) -> str:
    figure, out = Figure(figsize=_PANEL, layout="constrained"), io.StringIO()
    draw(figure.subplots(), *arguments)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "align_mol"}):
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + out.getvalue().partition("<svg")[2]


def front_picture(results: dict[str, Any]) -> Figure:
    """On all the prompt sets together."""
    panels, title = pairs(results), list(results["evaluation"])[-1]
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(_PANEL[0] * columns + 1, _PANEL[1] * rows + 1), layout="constrained")
    for number, pair in enumerate(panels, 1):
        draw_front(figure.add_subplot(rows, columns, number), results, title, pair)
    figure.suptitle(f"{title}: against the base, with 95% intervals")
    figure.supxlabel(results["judges"], fontsize=8, wrap=True)
    return figure
