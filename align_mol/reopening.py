"""A finished run, opened to evaluate it again. It needs none of the files that it was trained from."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from align_mol import trust
from align_mol.config import Config
from align_mol.config_file import load_config, read_settings
from align_mol.config_types import IN_MEMORY
from align_mol.data.conversations import opening
from align_mol.data.inputs import Inputs, read_rewards, read_test_labels, without
from align_mol.data.labels import Labels
from align_mol.data.pools import Pool, Prompt, PromptSet, read_prompts
from align_mol.data.tables import describe
from align_mol.errors import AlignMolError
from align_mol.policy.identity import require_same_weights
from align_mol.policy.source import ModelSource
from align_mol.run_folder import RunFolder
from align_mol.scratch import DiskDict
from align_mol.storage import Shards

_MAY_CHANGE = re.compile(r"\s*(evaluation\.|batch_tokens\s*=|objectives\.[^.=]+\.(judge|test_labels)\s*[.=])")


def reopen(
    target: Any,
    is_folder: bool,
    prompts: Any,
    adapters: Mapping[str, str | Path],
    overrides: Sequence[str],
    trusted: bool,
) -> tuple[Config, Inputs]:
    """The run's config with these changes, and its stored prompt sets with the new ones."""
    if refused := [override for override in overrides if not _MAY_CHANGE.match(override)]:
        raise AlignMolError(f"'{refused[0]}' would change the training. Put it in the config, and use `align-mol run`.")
    saved = load_config(_saved_settings(RunFolder.at(target)) if is_folder else target)
    config = load_config(saved, overrides)
    if is_folder and not trusted:
        trust.require(saved, config)
    new = {} if prompts is None else _named(prompts)
    new |= {
        name: source
        for name, source in config.evaluation.prompt_sets.items()
        if source != saved.evaluation.prompt_sets.get(name)
    }
    evaluation = dict(config.evaluation) | {"prompt_sets": new, "adapters": config.evaluation.adapters | dict(adapters)}
    config = load_config(dict(config) | {"evaluation": evaluation})

    folder = RunFolder.at(config.output_dir)
    folder.finished(folder.results)
    trained_on = _trained_on(folder, config)
    tests = {name: without(labels, trained_on, name, "the pool") for name, labels in _test_labels(config).items()}
    sets = _stored_sets(folder)
    for name, source in config.evaluation.prompt_sets.items():
        pool = read_prompts(source, config.seed, config.evaluation.max_prompts, trained_on, "that the run trained on")
        if not pool.prompts:
            raise AlignMolError(f"The run trained on every prompt in {describe(source)}. Evaluate on others.")
        sets[_free_name(name, pool, sets)] = pool
    if not sets and not tests:
        raise AlignMolError("This run has no prompt sets yet. Give one with --prompts.")
    judges = read_rewards(config, config.rewards.keys() - config.objectives.keys())
    return config, Inputs(judges, tests, sets, Pool())


def finished_results(folder: RunFolder, config: Config, source: ModelSource) -> dict[str, Any]:
    """The results of the first three stages, if the folder and the config are still those that gave them."""
    results = {key: folder.finished(folder.results)[key] for key in ("rewards", "pseudo_labels", "adapters")}
    adapters = results["adapters"]
    rewards = {name: folder.finished(folder.reward(name))["fingerprint"] for name in adapters["objectives"]}
    then = [adapters[key] for key in ("objectives", "sampling", "max_prompt_tokens")] + [
        Path(adapters["base_model"]).name
    ]
    now = [config.names, config.sampling.drawing, config.max_prompt_tokens, Path(source.base).name]
    if then != now or rewards != {name: found["fingerprint"] for name, found in results["rewards"].items()}:
        raise AlignMolError(f"The config has changed since {folder.path} last finished. Use `align-mol run` first.")
    require_same_weights(source.base, adapters)
    return results


def _saved_settings(folder: RunFolder) -> dict[str, Any]:
    settings = read_settings(folder.saved_config)
    for name, objective in settings["objectives"].items():
        if IN_MEMORY in (objective["function"], *(objective.get("judge") or {}).values()):
            raise AlignMolError(f"'{name}' was given in Python, so call align_mol.evaluate with that config instead.")
        if objective["test_labels"] == IN_MEMORY:
            objective["test_labels"] = None
    return settings | {"output_dir": folder.path}


def _named(prompts: Any) -> dict[str, Any]:
    """Sources by name, from that, from one source, or from a list of paths."""
    if isinstance(prompts, Mapping) and not {"dataset", "path"} & prompts.keys():
        return dict(prompts)
    is_paths = isinstance(prompts, list) and all(isinstance(part, Path) for part in prompts)
    named: dict[str, Any] = {}
    for source in prompts if is_paths else [prompts]:
        stem = Path(source).name.partition(".")[0] if isinstance(source, str | Path) else "prompts"
        name = re.sub(r"^(?![^\W\d])", "set-", re.sub(r"[^\w-]", "-", stem))[:36]
        named[f"{name}-{len(named) + 1}" if name in named else name] = source
    return named


def _trained_on(folder: RunFolder, config: Config) -> DiskDict:
    if not folder.pseudo_labels.exists():
        raise AlignMolError(f"{folder.pseudo_labels} is gone, so nothing shows which prompts the run trained on.")
    found = DiskDict((opening(row["messages"]), None) for row in Shards(folder.pseudo_labels).rows(["messages"]))
    if config.training.data != "pool":
        for labels in read_rewards(config, config.names).values():
            found.update((opening(pair.prompt), None) for pair in labels.pairs)
    return found


def _test_labels(config: Config) -> dict[str, Labels]:
    try:
        return read_test_labels(config)
    except AlignMolError as error:
        raise AlignMolError(f"{error} To go without, add --set objectives.NAME.test_labels=null.") from None


def _stored_sets(folder: RunFolder) -> dict[str, PromptSet]:
    sets: dict[str, dict[str, Prompt]] = {}
    for row in Shards(folder.evaluation).rows(["prompt_set", "key", "messages"]):
        sets.setdefault(row["prompt_set"], {})[row["key"]] = Prompt(row["key"], row["messages"])
    return {name: PromptSet(list(prompts.values()), {}) for name, prompts in sets.items()}


def _free_name(name: str, pool: PromptSet, sets: dict[str, PromptSet]) -> str:
    """A stored set keeps its name, so other prompts of the same name get a number."""
    keys, names = [prompt.key for prompt in pool.prompts], (name, *(f"{name}-{n + 2}" for n in range(len(sets))))
    return next(free for free in names if free not in sets or [p.key for p in sets[free].prompts] == keys)
