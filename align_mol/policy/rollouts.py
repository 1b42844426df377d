"""Replies from several adapters, each with its KL from the base.

The adapter's side of the KL comes from the sampling pass itself, so only the base reads the replies again.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from align_mol.config import Sampling
from align_mol.data.tokens import Chat, Exchange, Reply
from align_mol.policy import lora
from align_mol.policy.kernels import token_kl
from align_mol.policy.model import Policy
from align_mol.policy.sampling import Request, sample_batches
from align_mol.policy.scoring import in_batches, per_reply, tree_of


class Rollout(NamedTuple):
    replies: list[Reply]
    kl: list[float]  # for each reply, the sum over its tokens of KL(adapter ‖ base) at the sampling temperature


@torch.inference_mode()
def roll_out(
    policy: Policy, chat: Chat, updates: Sequence[lora.Factors], requests: Sequence[Request], settings: Sampling
) -> list[Rollout]:
    """A rollout for each request. The mean of an adapter's `kl` estimates the KL between the two as samplers."""
    found: dict[int, Rollout] = {}
    for batch in sample_batches(policy, chat, requests, settings, updates, with_states=True):
        for adapter, group in groupby(zip(*batch, strict=True), key=lambda item: requests[item[0]].adapter):
            indices, replies, states = zip(*group, strict=True)
            exchanges = [Exchange([], requests[i].prompt_ids, some) for i, some in zip(indices, replies, strict=True)]
            kl = _kl(policy, updates[adapter], exchanges, states, settings.temperature).view(len(indices), -1)
            found.update(zip(indices, map(Rollout, replies, kl.tolist()), strict=True))
    return [found[index] for index in range(len(requests))]


def _kl(
    policy: Policy, update: lora.Factors, exchanges: list[Exchange], states: Sequence[Tensor], temperature: float
) -> Tensor:
    if not update:
        return torch.zeros(sum(len(exchange.replies) for exchange in exchanges))
    totals = []
    for part in in_batches(policy, exchanges):
        trees = [tree_of(exchange) for exchange in exchanges[part]]
        lengths = [len(branch) for tree in trees for branch in tree.branches]
        steps = (row for rows in states[part] for row in rows)
        with lora.applied(policy.model, update):  # it may reach the head too
            tuned = policy.logits_of(torch.cat([row[:length] for row, length in zip(steps, lengths, strict=True)]))
        totals.append(per_reply(token_kl(tuned, policy.forward(trees)[0], temperature), lengths))
    return torch.cat(totals)
