"""Pseudo-labeled prompts as tensors, and the policy's scores on them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from align_mol.core.risk import Targets, densities
from align_mol.data.tokens import Exchange, Reply
from align_mol.policy import scoring
from align_mol.policy.model import Policy
from align_mol.scratch import DiskDict
from align_mol.storage import Row


def _padded(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


def _pair_weights(rows: Sequence[Row], objectives: Sequence[str], candidates: int) -> Tensor:
    weights = torch.ones(len(rows), len(objectives), candidates, candidates)
    for row, own in zip(rows, weights, strict=True):
        for name, values in row.get("pair_weights", {}).items():
            own[objectives.index(name), : len(values), : len(values)] = torch.tensor(values)
    return weights


def token_columns(exchange: Exchange) -> Row:
    """An exchange as a row of `pseudo_labels/` holds it."""
    columns = zip(("candidates", "candidate_ids", "cut"), zip(*exchange.replies, strict=True), strict=True)
    return {"messages": exchange.messages, "prompt_ids": exchange.prompt_ids, **dict(columns)}


@dataclass(frozen=True)
class Examples:
    exchanges: list[Exchange]
    base_log_probs: Tensor  # [P, N]
    targets: Targets

    @classmethod
    def from_rows(cls, rows: Sequence[Row], objectives: Sequence[str], shares: Tensor | None = None) -> "Examples":
        """From rows of `pseudo_labels/`. For `shares`, see `densities`."""
        exchanges = [
            Exchange(
                row["messages"], row["prompt_ids"], [*map(Reply, row["candidates"], row["candidate_ids"], row["cut"])]
            )
            for row in rows
        ]
        rewards = torch.stack(
            [_padded([row["rewards"][name] for row in rows], torch.float64) for name in objectives], 1
        )
        targets = Targets(
            rewards=(rewards - rewards[..., :1]).float(),  # a large offset would cost float32 the differences
            present=_padded([[True] * len(row["cut"]) for row in rows], torch.bool),
            vetoed=_padded([row["vetoed"] for row in rows], torch.bool),
            density=densities(
                torch.tensor([[name in row["objectives"] for name in objectives] for row in rows]), shares
            ),
            pair_weights=_pair_weights(rows, objectives, rewards.shape[2]),
        )
        return cls(exchanges, _padded([row["base_log_probs"] for row in rows], torch.float32), targets)

    def __len__(self) -> int:
        return len(self.exchanges)

    def select(self, prompts: Sequence[int], device: torch.device | str = "cpu") -> "Examples":
        chosen = list(prompts)
        exchanges = [self.exchanges[index] for index in chosen]
        return Examples(exchanges, self.base_log_probs[chosen].to(device), self.targets.select(chosen, device))

    def extremes(self, pull: Tensor, share: float) -> "Examples":
        """That share of each prompt's candidates, two at least, taken in turn from the most and the least pulled."""
        kept = []
        for exchange, pulls in zip(self.exchanges, pull.tolist(), strict=True):
            ranked = sorted(range(len(exchange.replies)), key=pulls.__getitem__)
            count = max(math.ceil(share * len(ranked)), 2)
            kept.append(sorted(ranked[: count // 2] + ranked[count // 2 - count :]))
        index, targets = _padded(kept, torch.long), self.targets
        kept_rows = targets.pair_weights.take_along_dim(index[:, None, :, None], 2)
        return Examples(
            [replace(e, replies=[e.replies[i] for i in some]) for e, some in zip(self.exchanges, kept, strict=True)],
            self.base_log_probs.gather(1, index),
            Targets(
                rewards=targets.rewards.take_along_dim(index[:, None], 2),
                present=_padded([[True] * len(some) for some in kept], torch.bool),
                vetoed=targets.vetoed.gather(1, index),
                density=targets.density,
                pair_weights=kept_rows.take_along_dim(index[:, None, None], 3),
            ),
        )

    def batches(self, policy: Policy) -> list["Examples"]:
        """Parts that fit the policy's token budget, on its device."""
        parts = scoring.in_batches(policy, self.exchanges)
        return [self.select(range(part.start, part.stop), policy.device) for part in parts]

    def scores(self, policy: Policy, beta: float) -> Tensor:
        """s = β · log(π(reply) / π_base(reply)), as [P, N], from one forward pass."""
        return self._scores(scoring.log_probs(policy, self.exchanges), beta)

    def all_scores(self, policy: Policy, beta: float) -> Tensor:
        """`scores` for any number of prompts, with no gradient."""
        return self._scores(scoring.all_log_probs(policy, self.exchanges), beta)

    def _scores(self, log_probs: Tensor, beta: float) -> Tensor:
        padded = torch.zeros_like(self.base_log_probs).masked_scatter(self.targets.present, log_probs)
        return beta * (padded - self.base_log_probs)


class StoredExamples:
    """Any number of rows on disk, of which a step reads its own."""

    def __init__(self, rows: Iterable[Row], objectives: Sequence[str]) -> None:
        self.objectives, self._rows, self._count = objectives, DiskDict(), 0
        self.pool_sizes: Counter[str] = Counter()
        for row in rows:
            self._rows.update([(self._count, row)])
            self._count += 1
            self.pool_sizes.update(row["objectives"])

    def __len__(self) -> int:
        return self._count

    def select(self, prompts: Iterable[int]) -> Examples:
        shares = torch.tensor([self.pool_sizes[name] for name in self.objectives]) / len(self)
        return Examples.from_rows([self._rows[index] for index in prompts], self.objectives, shares)
