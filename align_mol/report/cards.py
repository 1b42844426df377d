"""The model card of an adapter. It holds figures and names from the config, and no text from the user's data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from align_mol.core.tradeoffs import label
from align_mol.report.tables import estimate, rate


def named(adapters: dict[str, Any], weights: Sequence[float]) -> dict[str, float]:
    return {name: round(weight, 6) for name, weight in zip(adapters["objectives"], weights, strict=True)}


def card(results: dict[str, Any], weights: Sequence[float], merged: bool = False) -> str:
    adapters = results["adapters"]
    base = adapters["base_model"]
    tags = {
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["align-mol"],
    }
    if not Path(base).is_absolute():  # the hub refuses a path here
        tags["base_model"] = base
    loading = (
        'model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER", dtype="auto")'
        if merged
        else f'model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base!r}), "THIS_FOLDER")'
    )
    title = ", ".join(f"{name} {weight:g}" for name, weight in named(adapters, weights).items())
    lines = [
        f"---\n{yaml.safe_dump(tags)}---\n",
        f"# {title}\n",
        f"{'A model merged from a' if merged else 'A'} LoRA adapter for `{base}`, trained with align_mol.\n",
        *_scores(results, label(tuple(weights), adapters["objectives"])),
        "```python",
        *["from peft import PeftModel"] * (not merged),
        f"from transformers import AutoModelForCausalLM\n\n{loading}\n```\n",
        "It was trained on prompts rendered with `enable_thinking=False`, and on replies sampled at temperature "
        f"{adapters['sampling']['temperature']:g} with up to {adapters['sampling']['max_new_tokens']} tokens.\n",
    ]
    return "\n".join(lines)


def _scores(results: dict[str, Any], name: str) -> list[str]:
    figures: dict[str, Any] = next(reversed(results.get("evaluation", {}).values()), {})  # all the sets together
    if name not in figures or "judging" not in results:
        return ["These weights have not been evaluated.\n"]
    found = figures[name]
    return [
        "| Objective | Mean score | Win rate against the base |\n|---|---|---|",
        *(f"| {key} | {estimate(score)} | {rate(found['win_rates'][key])} |" for key, score in found["scores"].items()),
        f"\nOn {found['prompts']} held-out prompts, with 95% intervals. KL from the base is {estimate(found['kl'])} "
        f"nats a reply. {results['judges']}\n",
    ]
