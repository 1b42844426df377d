"""Replies from several adapters, each with its KL from the base.

The adapter's side of the KL comes from the sampling pass itself, so only the base reads the replies again, and
that pass also gives the probes' features.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from align_mol.config import Sampling
from align_mol.data.tokens import Chat, Exchange, Reply
from align_mol.policy import lora
from align_mol.policy.kernels import token_kl
from align_mol.policy.model import Policy
from align_mol.policy.sampling import Request, sample_batches
from align_mol.policy.scoring import readings


class Rollout(NamedTuple):
    replies: list[Reply]
    kl: list[float]  # for each reply, the sum over its tokens of KL(adapter ‖ base) at the sampling temperature
    features: Tensor  # [replies, F]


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
            kl, features = _read(policy, chat, updates[adapter], exchanges, states, settings.temperature)
            rows = (values.unflatten(0, (len(indices), -1)) for values in (kl, features))
            found |= {i: Rollout(some, k.tolist(), f) for i, some, k, f in zip(indices, replies, *rows, strict=True)}
    return [found[index] for index in range(len(requests))]


def _read(
    policy: Policy,
    chat: Chat,
    update: lora.Factors,
    exchanges: list[Exchange],
    states: Sequence[Tensor],
    temperature: float,
) -> tuple[Tensor, Tensor]:
    kl, features = [], []
    for reading in readings(policy, exchanges, chat.end_of_turn, head=bool(update)):
        features.append(reading.features)
        if not update:
            kl += [0.0] * len(reading.replies)
            continue
        steps = zip(
            (row for rows in states[reading.part] for row in rows), reading.replies, reading.lengths, strict=True
        )
        padded = torch.cat([pad(row[: len(reply.ids)], (0, 0, 0, n - len(reply.ids))) for row, reply, n in steps])
        with lora.applied(policy.model, update):  # it may reach the head too
            kl += reading.totals(token_kl(policy.logits_of(padded), reading.logits, temperature))
    return torch.tensor(kl), torch.cat(features)
