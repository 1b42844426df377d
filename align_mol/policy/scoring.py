"""What one pass over prompts and replies gives: log-probabilities, and the probes' features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from align_mol.data.tokens import Exchange
from align_mol.policy.kernels import token_log_probs
from align_mol.policy.model import Policy
from align_mol.policy.packing import Tree, batches

FEATURE_DEPTHS = (0.5, 0.6, 0.7)


def tree_of(exchange: Exchange) -> Tree:
    """Each branch starts with the prompt's last token, so that its i-th output predicts the reply's i-th token."""
    *trunk, last = exchange.prompt_ids
    return Tree(trunk, [[last, *reply.ids[:-1]] for reply in exchange.replies])


def per_reply(values: Tensor, lengths: list[int]) -> Tensor:
    return torch.stack([part.sum() for part in values.split(lengths)])


def log_probs(policy: Policy, exchanges: Sequence[Exchange]) -> Tensor:
    """log π(reply | prompt) of every reply in order, from one forward pass that gradients can flow through."""
    logits, _ = policy.forward([tree_of(exchange) for exchange in exchanges])
    replies = [reply.ids for exchange in exchanges for reply in exchange.replies]
    tokens = torch.tensor([token for ids in replies for token in ids], device=policy.device)
    return per_reply(token_log_probs(logits, tokens), [len(ids) for ids in replies])


def in_batches(policy: Policy, exchanges: Sequence[Exchange]) -> list[slice]:
    return list(batches([tree_of(exchange).size for exchange in exchanges], policy.batch_tokens))


@torch.no_grad()
def all_log_probs(policy: Policy, exchanges: Sequence[Exchange]) -> Tensor:
    """`log_probs` for any number of exchanges, a batch at a time."""
    parts = (log_probs(policy, exchanges[batch]).tolist() for batch in in_batches(policy, exchanges))
    return torch.tensor([value for part in parts for value in part])


@torch.no_grad()
def read(
    policy: Policy,
    exchanges: Sequence[Exchange],
    end_of_turn: int,
    with_log_probs: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[Tensor, Tensor]:
    """Features [replies, F] and, if asked for, log-probabilities [replies], from the same pass.

    The features are three middle layers' mean over the reply, their state at an end-of-turn token, and their state
    just before it. That token is shown after cut replies too, so that probes see one kind of text, but it is no part
    of their log-probability.
    """
    layers = sorted({max(round(depth * len(policy.layers)) - 1, 0) for depth in FEATURE_DEPTHS})
    totals, done = [], 0
    for batch in in_batches(policy, exchanges):
        trees, replies = [], []
        for exchange in exchanges[batch]:
            *trunk, last = exchange.prompt_ids
            words = [reply.ids if reply.cut else reply.ids[:-1] for reply in exchange.replies]
            trees.append(Tree(trunk, [[last, *ids, end_of_turn] for ids in words]))
            replies += exchange.replies
        lengths = [len(branch) for tree in trees for branch in tree.branches]
        logits, states = policy.forward(trees, layers, head=with_log_probs)
        parts = torch.cat(states, 1).split(lengths)
        summaries = [torch.cat([part[1:].mean(0, dtype=torch.float32), part[-1], part[-2]]) for part in parts]
        if not done:
            features = torch.empty(sum(len(exchange.replies) for exchange in exchanges), len(summaries[0]))
        features[done : done + len(parts)] = torch.stack(summaries)
        done += len(parts)
        if with_log_probs:
            padded = [token for r, n in zip(replies, lengths, strict=True) for token in r.ids + [-1] * (n - len(r.ids))]
            tokens = torch.tensor(padded, device=policy.device)
            totals += per_reply(token_log_probs(logits, tokens.clamp(min=0)) * (tokens >= 0), lengths).tolist()
        advance(len(trees))
    return features, torch.tensor(totals)
