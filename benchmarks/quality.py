"""How good a front of adapters is: held-out fit for tuning, and hypervolume at matched KL for the comparison."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from align_mol import Config
from align_mol.core.divergences import kl
from align_mol.core.estimates import win_rates
from align_mol.core.optimum import least_risk
from align_mol.core.risk import risks
from align_mol.core.tradeoffs import Weights
from align_mol.pipeline import open_job
from align_mol.policy import lora
from align_mol.policy.rollouts import roll_out
from align_mol.rewards.base import Replies
from align_mol.stages.distill import read_examples
from align_mol.stages.evaluate import request, with_features
from align_mol.training.drift import KL_POWER, drift

TOLERANCE = 0.1  # of matched KL
_TRIES = 12


def fit(config: Config, adapter: Path, weights: Weights) -> dict[str, Any]:
    """The share of the base's excess risk that an adapter removes on the pool's held-out slice.

    Its scores get their best scale, so that a method is not rewarded for moving further.
    """
    with open_job(config) as job, lora.applied(job.policy.model, lora.read(adapter)):
        _, held_out = read_examples(job)
        scores = held_out.all_scores(job.policy, 1.0).double()
    point = torch.tensor(weights, dtype=torch.float64)
    base, *scaled = (float(point @ risks(a * scores, held_out.targets, kl)) for a in (0, *torch.logspace(-2, 1, 60)))
    return {"fit": (base - min(scaled)) / (base - least_risk(held_out.targets, point, kl, "linear"))}


def _sampled(job: Any, factors: lora.Factors) -> dict[str, Any]:
    prompts = [prompt for pool in job.inputs.prompt_sets.values() for prompt in pool.prompts]
    requests = [request(job, prompt, 0) for prompt in prompts]
    rollouts = roll_out(job.policy, job.chat, [factors], requests, job.config.sampling)
    return record(job, with_features(job, prompts, requests, rollouts), float(np.mean([r.kl for r in rollouts])))


def record(job: Any, replies: Replies, kl: float) -> dict[str, Any]:
    """Replies [P, N] as text, with their scores [K, P, N] from the reward models."""
    exchanges = replies.exchanges
    return {
        "kl": kl,
        "scores": [job.reward_model(name)(replies).view(len(exchanges), -1).tolist() for name in job.config.names],
        "prompts": [exchange.messages[-1]["content"] for exchange in exchanges],
        "replies": [[reply.text for reply in exchange.replies] for exchange in exchanges],
        "tokens": float(np.mean([len(reply.ids) for exchange in exchanges for reply in exchange.replies])),
    }


def base_replies(config: Config) -> dict[str, Any]:
    with open_job(config) as job:
        return _sampled(job, {})


def scaled_to(target: float, scale: float, measure: Callable[[float], dict[str, Any]]) -> dict[str, Any]:
    """The first `measure(scale)` whose KL is near the target. KL is taken for a power of the scale, between 1 and 2."""
    power, before = KL_POWER, None
    for _ in range(_TRIES):
        found = measure(scale)
        if abs(found["kl"] / target - 1) <= TOLERANCE / 2:
            return found
        if before:
            power = min(max(math.log(found["kl"] / before[1], scale / before[0]), 1), 2)
        before = scale, found["kl"]
        scale *= (target / found["kl"]) ** (1 / power)
    raise RuntimeError(f"{_TRIES} scales did not bring the KL to {target:.2f}. The last gave {found['kl']:.2f}.")


def at_matched_kl(config: Config, adapters: dict[str, Path], anchor: str | None = None) -> dict[str, Any]:
    """Each adapter's `record` on the prompt sets, scaled to the KL of `anchor`, or else of the one nearest the base."""
    with open_job(config) as job:
        updates = {name: lora.read(folder) for name, folder in adapters.items()}
        prompts = read_examples(job)[1].exchanges
        rough = dict(zip(updates, drift(job, list(updates.values()), prompts), strict=True))
        anchor = anchor or min(rough, key=rough.__getitem__)
        at_anchor = _sampled(job, updates[anchor])

        def matched(update: lora.Factors, kl: float) -> dict[str, Any]:
            scale = (rough[anchor] / kl) ** (1 / KL_POWER)
            # A second look at a few replies costs less than a miss on all of them.
            scale *= (rough[anchor] / drift(job, [lora.scaled(update, scale)], prompts)[0]) ** (1 / KL_POWER)
            return scaled_to(at_anchor["kl"], scale, lambda scale: _sampled(job, lora.scaled(update, scale)))

        return {name: at_anchor if name == anchor else matched(updates[name], rough[name]) for name in updates}


def wins(found: dict[str, Any], base: dict[str, Any]) -> np.ndarray:
    """Win rates against the base, as [P, K]."""
    return win_rates(found["scores"], base["scores"]).T


def share(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The ratio of two results of `hypervolumes`, with its 95% interval."""
    first, *draws = ours / theirs
    return "{:.0%} ({:.0%} to {:.0%})".format(first, *np.quantile(draws, [0.025, 0.975]))
