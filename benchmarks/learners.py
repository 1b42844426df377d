"""Ways to learn a trade-off from few labels. All train the same LoRA with the same loop, and differ in the loss."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from align_mol import Config
from align_mol.core.divergences import kl
from align_mol.core.optimum import best_scores
from align_mol.core.risk import Targets, chances_to_differ, densities, mean_chance_to_differ
from align_mol.core.tradeoffs import Weights, grid
from align_mol.job import Job
from align_mol.pipeline import open_job
from align_mol.policy import lora, scoring
from align_mol.rewards.base import Replies
from align_mol.stages.pseudo_label import pseudo_label
from align_mol.stages.train_rewards import train_rewards
from align_mol.training.examples import Examples
from align_mol.training.loop import Trainer
from benchmarks.harness import in_memory
from benchmarks.truthfulqa import Split


def _train(job: Job, examples: Examples, held_out: Examples, weights: Weights) -> lora.Factors:
    trainer = Trainer(job, examples, held_out, weights)
    with tempfile.TemporaryDirectory() as scratch:
        trainer.train("Training", Path(scratch) / "checkpoint")
    return trainer.adapter.requires_grad_(False).factors(weights)


def _only(examples: Examples, objective: int) -> Examples:
    some = examples.select(examples.targets.density[:, objective].nonzero()[:, 0].tolist())
    return replace(some, targets=replace(some.targets, density=densities(some.targets.density > 0)))


def as_configured(job: Job, examples: Examples, held_out: Examples, weights: Weights) -> lora.Factors:
    """The product: PL-MOL, or with `training.data: labels` ERM-MOL."""
    return _train(job, examples, held_out, weights)


def hard(job: Job, examples: Examples, held_out: Examples, weights: Weights) -> lora.Factors:
    """Pseudo-labels of 0 and 1. Ranks stand in for the rewards, so that every margin is large."""
    ranks = examples.targets.rewards.argsort(2).argsort(2)
    return _train(job, replace(examples, targets=replace(examples.targets, rewards=10.0 * ranks)), held_out, weights)


def _corners(job: Job, examples: Examples, held_out: Examples) -> list[lora.Factors]:
    """DPO on each objective's own labels."""
    return [_train(job, _only(examples, k), held_out, corner) for k, corner in enumerate(grid(2, 2))]


def _blend(updates: list[lora.Factors], weights: Weights) -> lora.Factors:
    return lora.concatenate(*(lora.scaled(update, w) for update, w in zip(updates, weights, strict=True) if w))


def soups(job: Job, examples: Examples, held_out: Examples, weights: Weights) -> lora.Factors:
    """Rewarded Soups (Ramé et al. 2023), blended exactly."""
    return _blend(_corners(job, examples, held_out), weights)


def modpo(job: Job, examples: Examples, held_out: Examples, weights: Weights) -> lora.Factors:
    """MODPO (Zhou et al. 2024): DPO on the first objective's pairs, with the score (s − λ₂·r₂) / λ₁.

    r₂ is our probe for the second objective. It goes into the base's log-probabilities, and β here stands for β / λ₁.
    """
    first = _only(examples, 0)
    other = job.reward_model(job.config.names[1])(Replies(job, first.exchanges)).view(-1, 2).float()
    shift = weights[1] / weights[0] * other / job.config.training.beta
    return _train(job, replace(first, base_log_probs=first.base_log_probs + shift), held_out, (1.0, 0.0))


LEARNERS = {learner.__name__: learner for learner in (as_configured, hard, soups, modpo)}


def learn(config: Config, learner: str, weights: Weights, out: Path, folder: Path) -> dict[str, Any]:
    """Write the adapter, and return its log-probabilities on the validation split.

    The stages are called one by one, because a run would stop at a probe that 32 pairs cannot tell from chance.
    """
    with open_job(config) as job:
        pseudo_label(job, train_rewards(job))
        lora.write(LEARNERS[learner](job, *in_memory(job), weights), out, config.model)
    return log_probs(config, out, folder, "validation")


def log_probs(config: Config, adapter: Path | None, folder: Path, split: str) -> dict[str, Any]:
    with open_job(config) as job, lora.applied(job.policy.model, lora.read(adapter) if adapter else {}):
        return {"values": scoring.all_log_probs(job.policy, Split.read(folder, split).exchanges(job.chat)).tolist()}


def small_models(config: Config, weights: Weights, folder: Path, split: str) -> dict[str, Any]:
    """The scores of a policy that fitted the probes' pseudo-labels exactly, and the answers' log lengths."""
    with open_job(config) as job:
        train_rewards(job)
        replies = Replies(job, Split.read(folder, split).exchanges(job.chat))
        scores = torch.stack([job.reward_model(name)(replies) for name in config.names])
    questions = scores.split([len(exchange.replies) for exchange in replies.exchanges], 1)
    means = torch.tensor([mean_chance_to_differ(each[k].tolist() for each in questions) for k in range(len(scores))])
    mixed = []
    for rewards in questions:
        pair_weights = torch.tensor([*map(chances_to_differ, rewards.tolist())]) / means[:, None, None]
        present = torch.ones(1, rewards.shape[1], dtype=torch.bool)
        targets = Targets(rewards[None], present, ~present, torch.ones(1, len(scores)), pair_weights[None])
        mixed += best_scores(targets, torch.tensor(weights), kl)[0].tolist()
    return {"probes": mixed, "length": [math.log(len(r.ids)) for e in replies.exchanges for r in e.replies]}
