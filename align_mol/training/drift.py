"""How far an adapter has moved from the base, measured on its own replies, and the limit on that."""

from collections.abc import Sequence

import torch

from align_mol.core.tradeoffs import Weights
from align_mol.data.tokens import Exchange
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import lora
from align_mol.policy.conditioned import ConditionedLora
from align_mol.policy.rollouts import roll_out
from align_mol.policy.sampling import Request
from align_mol.terminal import progress, say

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
def keep_within_max_kl(
    job: Job, adapter: ConditionedLora, anchors: list[Weights], prompts: Sequence[Exchange]
) -> list[float]:
    """Scale each anchor's B down until it is within the limit, and return the scales. Blends of them move less.

    Training is not stopped at the limit, because an update's direction goes on improving after its size gets there.
    """
    limit = job.config.training.max_kl
    if limit is None:
        return [1.0] * len(anchors)
    mine = job.share(range(len(anchors)))
    with progress("Measuring KL from the base", len(mine)) as advance:
        found = _scales_within(job, limit, {index: adapter.factors(anchors[index]) for index in mine}, prompts)
        advance(len(mine))
    scales = [scale for _, scale in sorted(job.processes.gather(list(found.items())))]
    adapter.shrink(scales)
    if min(scales) < 1:
        say(f"Scaled the update by {' / '.join(f'{scale:.2f}' for scale in scales)} to stay within max_kl.")
    return scales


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
