"""How far an adapter has moved from the base, measured on its own replies, and the limit on that."""

from collections.abc import Sequence

import torch

from align_mol.data.tokens import Exchange
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import lora
from align_mol.policy.rollouts import roll_out
from align_mol.policy.sampling import Request
from align_mol.terminal import progress

KL_POWER = 1.5  # KL grows as the square of a small update, and more slowly for a large one
_REPLIES = 32


def drift(job: Job, updates: Sequence[lora.Factors], prompts: Sequence[Exchange]) -> list[float]:
    """Each update's mean KL from the base in nats a reply, on a few of the prompts."""
    prompts = prompts[:_REPLIES]
    each = _REPLIES // len(prompts)
    requests = [
        Request(prompt.prompt_ids, list(range(i * each, (i + 1) * each)), adapter)
        for adapter in range(len(updates))
        for i, prompt in enumerate(prompts)
    ]
    rollouts = roll_out(job.policy, job.chat, updates, requests, job.config.sampling)
    return torch.tensor([rollout.kl for rollout in rollouts]).view(len(updates), -1).mean(1).tolist()


@torch.no_grad()
def scales_for_max_kl(job: Job, updates: Sequence[lora.Factors], prompts: Sequence[Exchange]) -> list[float]:
    """For each update, the factor of at most 1 that brings it within the limit.

    Training is not stopped at the limit, because an update's direction goes on improving after its size gets there.
    """
    limit = job.config.training.max_kl
    if limit is None or not updates:
        return [1.0] * len(updates)
    mine = dict(job.share(enumerate(updates)))
    with progress("Measuring KL from the base", len(mine)) as advance:
        found = _scales_within(job, limit, mine, prompts)
        advance(len(mine))
    return [scale for _, scale in sorted(job.processes.gather(list(found.items())))]


def _scales_within(
    job: Job, limit: float, updates: dict[int, lora.Factors], prompts: Sequence[Exchange]
) -> dict[int, float]:
    scales, unsettled = dict.fromkeys(updates, 1.0), list(updates)
    for _ in range(12):
        if not unsettled:
            return scales
        measured = drift(job, [lora.scaled(updates[index], scales[index]) for index in unsettled], prompts)
        over = {index: kl for index, kl in zip(unsettled, measured, strict=True) if kl > limit}
        for index, kl in over.items():
            scales[index] *= (0.95 * limit / kl) ** (1 / KL_POWER)
        # Nearer than this, the power law is more exact than another measurement.
        unsettled = [index for index, kl in over.items() if kl >= 1.5 * limit]
    raise AlignMolError(f"training.max_kl: {limit} is below the rounding noise of this dtype. Raise it.")
