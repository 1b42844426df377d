"""Results as tables, for the terminal and the page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from align_mol.core.tradeoffs import BASE
from align_mol.terminal import printable

_CHANCE = "Chance is accuracy 0.5 and log-loss 0.693."


@dataclass(frozen=True)
class Sheet:
    """A table of text. The page lays it out by its fields, and the terminal through `__rich__`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""

    def __rich__(self) -> Table:
        title, caption = Text(printable(self.title)), Text(printable(self.caption))
        table = Table(title=title, caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
        for index, name in enumerate(self.header):
            table.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        return table


def estimate(found: dict[str, Any]) -> str:
    """A mean to the second digit of its interval, whatever the units."""
    mean, margin = found["mean"], found["margin"]
    if not margin:
        return f"{mean:.3g}"
    digits = max(1 - math.floor(math.log10(margin)), 0)
    return f"{mean:.{digits}f} ±{margin:.{digits}f}" if digits < 7 else f"{mean:.2e} ±{margin:.0e}"


def _weights(weights: Sequence[float]) -> str:
    return " / ".join(f"{weight:.2f}" for weight in weights)


def reward_sheet(rewards: dict[str, Any]) -> Sheet:
    rows = []
    for name, found in rewards.items():
        if "held_out" not in found:
            rows.append([name, f"{found['kind']}, no labels", "", "", "", ""])
        for part, title in ("held_out", found["kind"]), ("test", "on test_labels"), ("length_only", "length only"):
            if quality := found.get(part):
                figures = (f"{quality[key]:.3f}" for key in ("accuracy", "log_loss", "calibration_error"))
                rows.append([name if part == "held_out" else "", title, str(quality["pairs"]), *figures])
    header = ["Objective", "Predictor", "Pairs", "Accuracy", "Log-loss", "Calibration error"]
    return Sheet("Reward models on held-out pairs", header, rows, _CHANCE)


def risk_sheet(adapters: dict[str, Any]) -> Sheet:
    rows = [
        [_weights(found["weights"]), *(f"{found[key]:.4f}" for key in ("risk", "excess_risk", "base_excess_risk"))]
        for found in adapters["tradeoffs"].values()
    ]
    header = [" / ".join(adapters["objectives"]), "Risk", "Excess risk", "Excess risk of the base"]
    return Sheet(f"Adapters on {adapters['held_out_prompts']} held-out prompts of the pool", header, rows)


def _row_name(name: str, adapters: dict[str, Any]) -> str:
    return _weights(adapters["tradeoffs"][name]["weights"]) if name in adapters["tradeoffs"] else name


def rate(found: dict[str, Any]) -> str:
    return f"{found['mean']:.0%} ({100 * found['low']:.0f}–{100 * found['high']:.0f})"


def evaluation_sheets(results: dict[str, Any], title: str) -> list[Sheet]:
    """What the adapters score on a prompt set, and how they compare with the base."""
    adapters, figures, front = results["adapters"], results["evaluation"][title], results["fronts"][title]
    names, corner = adapters["objectives"], " / ".join(adapters["objectives"])
    scores = [
        [
            _row_name(name, adapters),
            *(estimate(found["scores"][objective]) for objective in names),
            estimate(found["kl"]),
            f"{found['tokens']:.0f}",
            *(f"{found[key]:.0%}" for key in ("share_cut", "share_looping")),
        ]
        for name, found in figures.items()
    ]
    wins = [
        [
            _row_name(name, adapters) + " *" * (name in front["dominated"]),
            *("" if name == BASE else rate(each) for each in (*found["win_rates"].values(), found["wins_on_all"])),
            *(f"{v['mean']:.1%} (≤{v['at_most']:.1%})" for v in found["violations"].values()),
        ]
        for name, found in figures.items()
        if name != BASE or found["violations"]
    ]
    vetoes = [f"{objective} vetoed" for objective in figures[BASE]["violations"]]
    disorder = [name for name, order in front["order"].items() if order["in_order"] < order["pairs"]]
    remarks = [
        "Hypervolume from the origin: {mean:.3f} ({low:.3f}–{high:.3f}).".format(**front["hypervolume"]),
        f"Out of the weights' order: {', '.join(disorder)}." if disorder else "Win rates follow the weights in order.",
        *["* Another is at least as good on every objective."] * bool(front["dominated"]),
    ]
    title = f"{title}, {figures[BASE]['prompts']} prompts"
    return [
        Sheet(f"{title}: mean scores", [corner, *names, "KL", "Tokens", "Cut", "Loops"], scores, "With 95% intervals."),
        Sheet(
            f"{title}: win rates against the base",
            [corner, *names, "On all", *vetoes],
            wins,
            " ".join([*remarks, results["judges"]]),
        ),
    ]


def test_label_sheet(results: dict[str, Any]) -> Sheet:
    adapters = results["adapters"]
    rows = [
        [
            _row_name(name, adapters),
            objective,
            str(found["pairs"]),
            f"{found['accuracy']:.3f}",
            f"{found['log_loss']:.3f}",
        ]
        for name, by_objective in results["test_labels"].items()
        for objective, found in by_objective.items()
        if name != BASE
    ]
    header = [" / ".join(adapters["objectives"]), "Labels", "Pairs", "Accuracy", "Log-loss"]
    return Sheet("Adapters on test_labels", header, rows, _CHANCE)


def _examples(found: dict[str, Any]) -> list[str]:
    def brief(text: str) -> str:
        return repr(text if len(text) <= 70 else f"{text[:70]}…")

    def last_turn(messages: list[dict[str, str]]) -> str:
        return brief(messages[-1]["content"]) + f", after {len(messages) - 1} messages" * (len(messages) > 1)

    pairs = {name: objective["example"] for name, objective in found["objectives"].items() if "example" in objective}
    return [f"A prompt of the pool: {last_turn(found['pool']['example'])}"] + [
        f"A pair for '{name}': {last_turn(e['prompt'])}\n  better: {brief(e['better'])}\n  worse:  {brief(e['worse'])}"
        for name, e in pairs.items()
    ]


def input_summary(found: dict[str, Any]) -> list[Sheet | str]:
    """What `check` found."""
    rows = [
        [name, objective["kind"], *(str(objective.get(key) or "") for key in ("shape", "rows", "pairs", "pool"))]
        for name, objective in found["objectives"].items()
    ]
    pool, estimates = found["pool"], found["estimates"]
    return [
        Sheet("Objectives", ["Objective", "Reward model", "Labels", "Rows", "Pairs", "Pool"], rows),
        f"Pool: {pool['prompts']:,} prompts from {pool['rows']:,} rows; {pool['held_out']:,} held out, "
        f"{pool['with_candidates']:,} with their own candidates.",
        *_examples(found),
        *(f"Prompt set '{name}': {count:,} prompts." for name, count in found["prompt_sets"].items()),
        f"Adapters: {len(found['tradeoffs'])}, by {found['method']} training.",
        f"Estimate: {estimates['prompt_tokens']:,} prompt tokens ({estimates['share_of_prompts_shortened']:.0%} of "
        f"prompts shortened), up to {estimates['reply_tokens']:,} reply tokens, and "
        f"{decimal(estimates['pseudo_label_bytes'])} of pseudo-labels.",
        *found["notes"],
    ]
