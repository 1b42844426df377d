"""Everything that a config points to, read and checked before any model loads."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from align_mol.config import Config
from align_mol.data.conversations import opening
from align_mol.data.functions import import_function
from align_mol.data.labels import Labels, read_labels
from align_mol.data.pairs import openings
from align_mol.data.pools import Pool, PromptSet, read_pool, read_prompts
from align_mol.errors import AlignMolError

MAX_TEST_PAIRS = 5000


@dataclass(frozen=True)
class Inputs:
    labels: dict[str, Labels]  # by the keys of `config.rewards`
    test_labels: dict[str, Labels]
    prompt_sets: dict[str, PromptSet]
    pool: Pool


def read_inputs(config: Config) -> Inputs:
    labels, test_labels = read_rewards(config, config.rewards), read_test_labels(config)
    for name, tests in test_labels.items():
        test_labels[name] = without(tests, openings(labels[name].pairs), name, "`labels`")
    prompt_sets = {
        name: read_prompts(source, config.seed, config.evaluation.max_prompts)
        for name, source in config.evaluation.prompt_sets.items()
    }
    return Inputs(labels, test_labels, prompt_sets, read_pool(config, tested(prompt_sets, test_labels)))


def read_rewards(config: Config, names: Iterable[str]) -> dict[str, Labels]:
    """The labels of these reward models. Their functions are imported, to fail early."""
    labels = {}
    for name in names:
        reward = config.rewards[name]
        if reward.function is not None:
            import_function(reward.function)
        if reward.labels is not None:
            labels[name] = read_labels(reward.labels, reward, config.seed, reward.max_labels)
    return labels


def read_test_labels(config: Config) -> dict[str, Labels]:
    return {
        name: read_labels(objective.test_labels, objective, config.seed, MAX_TEST_PAIRS)
        for name, objective in config.objectives.items()
        if objective.test_labels is not None
    }


def tested(prompt_sets: dict[str, PromptSet], test_labels: dict[str, Labels]) -> frozenset[str]:
    """The openings of the prompts that evaluate the adapters, and so must not train them."""
    in_sets = {opening(prompt.messages) for pool in prompt_sets.values() for prompt in pool.prompts}
    return frozenset(in_sets | openings(pair for labels in test_labels.values() for pair in labels.pairs))


def without(labels: Labels, seen: Container[str], name: str, place: str) -> Labels:
    pairs = [pair for pair in labels.pairs if not any(text in seen for text in openings([pair]))]
    if not pairs:
        raise AlignMolError(f"objectives.{name}.test_labels: every prompt is in {place} too. Use other prompts.")
    shared = {f"pairs whose prompt is in {place}": len(labels.pairs) - len(pairs)} if pairs != labels.pairs else {}
    return Labels(pairs, labels.shape, labels.rows, labels.skipped | shared)
