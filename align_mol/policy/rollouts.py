"""Replies from several adapters, each with its KL from the base.

The adapter's side of the KL comes from the sampling pass itself, so only the base reads the replies again, and
that pass also gives the probes' features.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from align_mol.config import Sampling
from align_mol.data.tokens import Chat, Exchange, Reply
from align_mol.policy import lora
from align_mol.policy.kernels import token_kl
from align_mol.policy.model import Policy
from align_mol.policy.packing import batches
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
        asked = [requests[index] for index in batch.requests]
        groups = list(_by_prompt(asked, batch.replies, policy.batch_tokens))
        exchanges = [
            Exchange([], asked[rows[0]].prompt_ids, [r for row in rows for r in batch.replies[row]]) for rows in groups
        ]
        order = [row for rows in groups for row in rows]
        steps = [(asked[row].adapter, states) for row in order for states in batch.states[row]]
        kl, features = (
            x.unflatten(0, (len(order), -1)) for x in _read(policy, chat, updates, exchanges, steps, settings)
        )
        for place, row in enumerate(order):
            found[batch.requests[row]] = Rollout(batch.replies[row], kl[place].tolist(), features[place])
    return [found[index] for index in range(len(requests))]


def _by_prompt(requests: list[Request], replies: list[list[Reply]], budget: int) -> Iterator[list[int]]:
    """Requests with one prompt, as many as a pass has room for, so that the base reads it once for all of them."""
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        alike[tuple(request.prompt_ids)].append(row)
    for rows in alike.values():
        sizes = [sum(len(reply.ids) for reply in replies[row]) for row in rows]
        yield from (rows[part] for part in batches(sizes, budget))


def _read(
    policy: Policy,
    chat: Chat,
    updates: Sequence[lora.Factors],
    exchanges: list[Exchange],
    steps: list[tuple[int, Tensor]],
    settings: Sampling,
) -> tuple[Tensor, Tensor]:
    """KL and features. `steps` has each reply's adapter, and what its head read at each step."""
    head, used = policy.model.get_output_embeddings(), sorted({adapter for adapter, _ in steps})
    on_head = [
        {name: pair for name, pair in updates[i].items() if policy.model.get_submodule(name) is head} for i in used
    ]
    moved = torch.tensor([bool(updates[adapter]) for adapter, _ in steps])
    kl, features, done = torch.zeros(len(steps)), [], 0
    for reading in readings(policy, exchanges, chat.end_of_turn, head=bool(moved.any())):
        features.append(reading.features)
        part = slice(done, done := done + len(reading.replies))
        if moved.any():
            rows = zip(steps[part], reading.replies, reading.lengths, strict=True)
            states = torch.cat([pad(row[: len(r.ids)], (0, 0, 0, n - len(r.ids))) for (_, row), r, n in rows])
            adapters = torch.tensor([used.index(adapter) for adapter, _ in steps[part]])
            with lora.side_by_side(policy.model, on_head) as choose:
                choose(adapters.repeat_interleave(torch.tensor(reading.lengths)))
                tuned = policy.logits_of(states)
            kl[part] = torch.tensor(reading.totals(token_kl(tuned, reading.logits, settings.temperature)))
    return kl.where(moved, 0.0), torch.cat(features)
