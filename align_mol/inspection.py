"""`check`: read and count every input, and estimate the work, with no weights loaded."""

from collections.abc import Iterator
from itertools import combinations, islice
from statistics import fmean
from typing import Any

from align_mol.config import Config
from align_mol.config_file import ConfigLike, load_config
from align_mol.data.inputs import Inputs, read_inputs
from align_mol.policy.source import ModelSource

_SAMPLE = 500
_BYTES_PER_TOKEN = 10  # ids and text, compressed, in the cache and in pseudo_labels/


def check(config: ConfigLike) -> dict[str, Any]:
    """Counts of the inputs, estimates of tokens and disk, and notes on what may surprise."""
    config = load_config(config)
    inputs = read_inputs(config)
    pool, counts = inputs.pool, inputs.pool.counts.items()
    objectives: dict[str, Any] = {}
    for name, objective in config.objectives.items():
        size = sum(count for kind, count in counts if name in kind.objectives)
        objectives[name] = {"kind": objective.kind, "rows": 0, "pool": size}
        if labels := inputs.labels.get(name):
            objectives[name] |= {"shape": labels.shape, "rows": labels.rows, "pairs": len(labels.pairs)}
            objectives[name]["skipped"] = labels.skipped
            pair = labels.pairs[0]
            better, worse = (pair.first, pair.second) if pair.target >= 0.5 else (pair.second, pair.first)
            objectives[name]["example"] = {"prompt": pair.prompt, "better": better, "worse": worse}
    for reward in config.rewards.values():
        part = reward.finetune or reward.rubric
        if model := reward.reward_model or reward.backbone or (part and part.model):
            ModelSource.locate(model)
    return {
        "objectives": objectives,
        "pool": {
            "rows": pool.rows,
            "prompts": len(pool),
            "held_out": sum(count for kind, count in counts if kind.held_out),
            "with_candidates": pool.with_candidates,
            "skipped": pool.skipped,
            "example": next(iter(pool)).messages,
        },
        "prompt_sets": {name: len(found.prompts) for name, found in inputs.prompt_sets.items()},
        "tradeoffs": list(config.weights()),
        "method": config.method,
        "estimates": _estimates(config, inputs),
        "notes": list(notes(config, inputs)),
    }


def _estimates(config: Config, inputs: Inputs) -> dict[str, Any]:
    """From the first prompts of the pool, whose order is random. Sampled replies count at their longest."""
    source = ModelSource.locate(config.model)
    chat = source.chat(config.max_prompt_tokens, config.sampling.max_new_tokens, source.tokenizer(rough=True))
    prompts = inputs.pool
    some = list(islice(prompts, _SAMPLE))
    fitted = [chat.fit_prompt(prompt.messages) for prompt in some]
    longest = config.sampling.candidates * config.sampling.max_new_tokens
    prompt_tokens = round(len(prompts) * fmean(len(ids) for ids, _ in fitted))
    reply_tokens = round(
        len(prompts) * fmean(sum(len(chat.written(c).ids) for c in p.candidates) or longest for p in some)
    )
    return {
        "prompt_tokens": prompt_tokens,
        "reply_tokens": reply_tokens,
        "share_of_prompts_shortened": fmean(shortened for _, shortened in fitted),
        "pseudo_label_bytes": _BYTES_PER_TOKEN * (prompt_tokens + reply_tokens),
    }


def notes(config: Config, inputs: Inputs) -> Iterator[str]:
    """What was left out of the inputs, and pools that cannot be traded off."""
    parts = {f"the labels of '{name}'": labels.skipped for name, labels in inputs.labels.items()}
    parts |= {f"the test labels of '{name}'": labels.skipped for name, labels in inputs.test_labels.items()}
    parts |= {f"the prompt set '{name}'": pool.skipped for name, pool in inputs.prompt_sets.items()}
    for place, skipped in (parts | {"the pool": inputs.pool.skipped}).items():
        for reason, count in skipped.items():
            yield f"Left out of {place}: {count} {reason}."
    memberships = {frozenset(kind.objectives) for kind in inputs.pool.counts}
    for first, second in combinations(config.names, 2):
        if memberships and not any({first, second} <= names for names in memberships):
            yield (
                f"The pools of '{first}' and '{second}' share no prompt, so the weights trade them off only as far as "
                "the model generalizes from one pool to the other."
            )
