"""What one pass over prompts and replies gives: log-probabilities, and the probes' features."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from align_mol.data.tokens import Exchange, Reply
from align_mol.policy.kernels import token_log_probs
from align_mol.policy.model import Policy
from align_mol.policy.packing import Tree, batches
from align_mol.policy.pooling import pooled

FEATURE_DEPTHS = (0.5, 0.6, 0.7)


def tree_of(exchange: Exchange) -> Tree:
    """Each branch starts with the prompt's last token, so that its i-th output predicts the reply's i-th token."""
    *trunk, last = exchange.prompt_ids
    return Tree(trunk, [[last, *reply.ids[:-1]] for reply in exchange.replies])


def log_probs(policy: Policy, exchanges: Sequence[Exchange]) -> Tensor:
    """log π(reply | prompt) of every reply in order, from one forward pass that gradients can flow through."""
    logits, _ = policy.forward([tree_of(exchange) for exchange in exchanges])
    replies = [reply.ids for exchange in exchanges for reply in exchange.replies]
    tokens = torch.tensor([token for ids in replies for token in ids], device=policy.device)
    return torch.stack([part.sum() for part in token_log_probs(logits, tokens).split([len(ids) for ids in replies])])


def in_batches(policy: Policy, exchanges: Sequence[Exchange]) -> list[slice]:
    return list(batches([tree_of(exchange).size for exchange in exchanges], policy.batch_tokens))


@torch.no_grad()
def all_log_probs(policy: Policy, exchanges: Sequence[Exchange]) -> Tensor:
    """`log_probs` for any number of exchanges, a batch at a time."""
    parts = (log_probs(policy, exchanges[batch]).tolist() for batch in in_batches(policy, exchanges))
    return torch.tensor([value for part in parts for value in part])


class Reading(NamedTuple):
    part: slice  # of the exchanges
    features: Tensor  # [replies, F]
    logits: Tensor  # [T, V] for each reply's tokens, and one or two more
    lengths: list[int]  # how many rows of `logits` each reply has
    replies: list[Reply]

    def totals(self, values: Tensor) -> list[float]:
        """From a value for each row of `logits`, each reply's sum over its own tokens."""
        parts = zip(values.split(self.lengths), self.replies, strict=True)
        return torch.stack([part[: len(reply.ids)].sum() for part, reply in parts]).tolist()


@torch.no_grad()
def readings(policy: Policy, exchanges: Sequence[Exchange], end_of_turn: int, head: bool) -> Iterator[Reading]:
    """A batch at a time. Without `head` there are no logits.

    The features are three middle layers' states, `pooled`. An end-of-turn token is shown after cut replies too, so
    that probes see one kind of text.
    """
    layers = sorted({max(round(depth * len(policy.layers)) - 1, 0) for depth in FEATURE_DEPTHS})
    for batch in in_batches(policy, exchanges):
        trees, replies, tokens = [], [], []
        for exchange in exchanges[batch]:
            *trunk, last = exchange.prompt_ids
            words = [reply.ids if reply.cut else reply.ids[:-1] for reply in exchange.replies]
            trees.append(Tree(trunk, [[last, *ids, end_of_turn] for ids in words]))
            replies += exchange.replies
            tokens.append((words, set(exchange.prompt_ids)))
        lengths = [len(branch) for tree in trees for branch in tree.branches]
        logits, states = policy.forward(trees, layers, head)
        parts = iter(torch.cat(states, 1).split(lengths))
        features = torch.stack([pooled(next(parts), ids, in_prompt) for words, in_prompt in tokens for ids in words])
        yield Reading(batch, features.cpu(), logits, lengths, replies)


def read(
    policy: Policy,
    exchanges: Sequence[Exchange],
    end_of_turn: int,
    with_log_probs: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[Tensor, Tensor]:
    """Features [replies, F] and, if asked for, log-probabilities [replies], from the same pass."""
    totals, done = [], 0
    for reading in readings(policy, exchanges, end_of_turn, with_log_probs):
        if not done:
            features = torch.empty(sum(len(exchange.replies) for exchange in exchanges), reading.features.shape[1])
        features[done : done + len(reading.replies)] = reading.features
        done += len(reading.replies)
        if with_log_probs:
            rows = zip(reading.replies, reading.lengths, strict=True)
            tokens = torch.tensor(
                [token for reply, n in rows for token in (*reply.ids, 0, 0)[:n]], device=policy.device
            )
            totals += reading.totals(token_log_probs(reading.logits, tokens))
        advance(len(exchanges[reading.part]))
    return features, torch.tensor(totals)
