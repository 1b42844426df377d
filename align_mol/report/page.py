"""report.html: one file that needs no network."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from align_mol.core.tradeoffs import BASE
from align_mol.report import cards, plots, tables
from align_mol.report.figures import ByTradeoff, by_set
from align_mol.storage import Row

MOST_PROMPTS = 100  # of a set, and fewer with many adapters
_MOST_REPLIES = 5000


def render(run: str, results: dict[str, Any], rows: list[Row]) -> str:
    """With no `rows`, the page holds no prompt and no reply."""
    adapters, texts = results["adapters"], by_set(rows)
    sets = [
        {
            "title": title,
            "plots": [
                _plot(plots.draw_front, results, title, pair, f"ring-{number}-{panel}")
                for panel, pair in enumerate(plots.pairs(results))
            ],
            "sheets": tables.evaluation_sheets(results, title),
        }
        for number, title in enumerate(results["evaluation"])
    ]
    names = [name for name in next(iter(results["evaluation"].values()), adapters["tradeoffs"]) if name != BASE]
    rewards = results["rewards"] | {f"{name}.judge": j for name, j in results["judging"].items() if "held_out" in j}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files("align_mol.report").joinpath("page.html").read_text("utf-8")).render(
        run=run,
        model=Path(adapters["base_model"]).name,
        judges=results["judges"],
        objectives=adapters["objectives"],
        sets=sets,
        has_text=bool(rows),
        slider=len(adapters["objectives"]) == 2,
        data={
            "adapters": [_adapter(run, name, adapters) for name in names],
            "prompts": [_prompts(texts[title], names) if rows else [] for title in results["evaluation"]],
        },
        test_labels=tables.test_label_sheet(results) if results["test_labels"] else None,
        rewards=tables.reward_sheet(rewards),
        calibrations=[
            _plot(plots.draw_calibration, name, found)
            for name, found in rewards.items()
            if "reliability" in found.get("held_out", ())
        ],
        risks=tables.risk_sheet(adapters),
        curves=_plot(plots.draw_training, adapters["trainings"]),
    )


def _plot(draw: Any, *arguments: Any) -> Markup:
    return Markup(plots.svg(draw, *arguments))  # matplotlib escapes the text in it


def _adapter(run: str, name: str, adapters: dict[str, Any]) -> dict[str, str]:
    if name not in adapters["tradeoffs"]:
        return {"title": name, "code": f"# {name} is not one of this run's adapters."}
    weights = cards.named(adapters, adapters["tradeoffs"][name]["weights"])
    return {
        "title": ", ".join(f"{objective} {weight:g}" for objective, weight in weights.items()),
        "code": f"model, tokenizer = align_mol.load({run!r}, {weights})",
    }


def _prompts(found: ByTradeoff, names: list[str]) -> list[dict[str, Any]]:
    """Evenly spread over the set, each with the first reply of the base and of each adapter."""

    def reply(row: Row) -> dict[str, str]:
        scores = ", ".join(f"{name} {values[0]:.3g}" for name, values in row["scores"].items())
        return {"text": row["replies"][0] + " […]" * row["cut"][0], "scores": scores}

    total = len(found[BASE])
    count = min(total, MOST_PROMPTS, _MOST_REPLIES // len(names))
    return [
        {"messages": found[BASE][index]["messages"], "replies": [reply(found[name][index]) for name in (BASE, *names)]}
        for index in (number * total // count for number in range(count))
    ]
