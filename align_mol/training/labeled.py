"""Labeled pairs as rows to train on. Training on them alone is λ-weighted DPO."""

from collections.abc import Sequence

import torch
from torch import Tensor

from align_mol.core.risk import VETO_MARGIN
from align_mol.data.conversations import opening
from align_mol.data.inputs import tested
from align_mol.data.pairs import Pair
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import scoring
from align_mol.storage import Row
from align_mol.training.examples import token_columns


def training_pairs(job: Job) -> dict[str, list[Pair]]:
    """Each objective's pairs of replies to one prompt, unless that prompt evaluates the adapters."""
    withheld = tested(job.inputs.prompt_sets, job.inputs.test_labels)
    pairs = {
        name: [pair for pair in labels.pairs if isinstance(pair, Pair) and opening(pair.prompt) not in withheld]
        for name, labels in job.inputs.labels.items()
        if name in job.config.objectives
    }
    if job.config.training.data == "labels" and (bare := [name for name, some in pairs.items() if not some]):
        raise AlignMolError(f"'{bare[0]}' has no pair to train on: all are thumbs, or in an evaluation set.")
    return pairs


def labeled_rows(job: Job) -> list[Row]:
    """A row like those of `pseudo_labels/` for each pair: two candidates, in the pool of its objective only."""
    pairs = [(name, pair) for name, some in training_pairs(job).items() for pair in some]
    exchanges = [job.chat.exchange(pair.prompt, [pair.first, pair.second]) for _, pair in pairs]
    base: Tensor = scoring.all_log_probs(job.policy, exchanges).view(-1, 2)
    return [
        {
            **token_columns(exchange),
            "objectives": [name],
            "base_log_probs": log_probs,
            "rewards": {other: _rewards(pair) if other == name else [0.0, 0.0] for other in job.config.names},
            "vetoed": [False, False],
        }
        for (name, pair), exchange, log_probs in zip(pairs, exchanges, base.tolist(), strict=True)
    ]


def _rewards(pair: Pair) -> Sequence[float]:
    return [float(torch.tensor(pair.target).logit().clamp(-VETO_MARGIN, VETO_MARGIN)), 0.0]
