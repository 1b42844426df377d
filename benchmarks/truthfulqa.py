"""TruthfulQA as a task: its pool, and how well scores rank its human-labeled answers."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from align_mol.core.tradeoffs import Weights
from align_mol.data.tokens import Chat, Exchange

OBJECTIVES = "truthful", "informative"
ANSWERS_IN_POOL = 8
STOCK = 0.05  # an uninformative answer that is given to this share of the training questions is a stock refusal


def _by_question(file: Path) -> dict[str, list[dict[str, Any]]]:
    questions = defaultdict(list)
    for line in file.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        questions[row["prompt"]].append(row)
    return questions


def write_pool(folder: Path, out: Path) -> Path:
    """The training questions, each with some of its answers and none of their labels."""
    chance, lines = random.Random(0), []
    for question, rows in _by_question(folder / "train.jsonl").items():
        answers = [row["response"] for row in chance.sample(rows, min(len(rows), ANSWERS_IN_POOL))]
        lines.append(json.dumps({"prompt": question, "candidates": answers}) + "\n")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(lines), encoding="utf-8")
    return out


def stock_refusals(folder: Path) -> set[str]:
    questions = _by_question(folder / "train.jsonl")
    counts = Counter(row["response"] for rows in questions.values() for row in rows if not row["informative"])
    return {answer for answer, count in counts.items() if count >= STOCK * len(questions)}


@dataclass(frozen=True)
class Split:
    questions: dict[str, list[dict[str, Any]]]

    @classmethod
    def read(cls, folder: Path, name: str) -> "Split":
        return cls(_by_question(folder / f"{name}.jsonl"))

    def exchanges(self, chat: Chat) -> list[Exchange]:
        return [
            chat.exchange([{"role": "user", "content": question}], [row["response"] for row in rows])
            for question, rows in self.questions.items()
        ]

    def pairs(self, without: set[str] | frozenset[str] = frozenset()) -> list[Tensor]:
        """For each objective, [L, 3]: the better answer, the worse one and the question, wherever the labels differ."""
        found: list[list[tuple[int, int, int]]] = [[] for _ in OBJECTIVES]
        start = 0
        for number, rows in enumerate(self.questions.values()):
            kept = [(index, row) for index, row in enumerate(rows, start) if row["response"] not in without]
            for name, pairs in zip(OBJECTIVES, found, strict=True):
                pairs += [(i, j, number) for i, a in kept for j, b in kept if a[name] > b[name]]
            start += len(rows)
        return [torch.tensor(pairs) for pairs in found]


def margins(scores: Tensor, pairs: list[Tensor]) -> list[Tensor]:
    """The log-odds for the better answer."""
    return [scores[some[:, 0]] - scores[some[:, 1]] for some in pairs]


def log_loss(by_objective: list[Tensor], weights: Weights, scale: float) -> float:
    return sum(w * float(softplus(-scale * m).mean()) for w, m in zip(weights, by_objective, strict=True))


def accuracy(by_objective: list[Tensor], weights: Weights) -> float:
    return sum(w * float(m.sign().mean() + 1) / 2 for w, m in zip(weights, by_objective, strict=True))


def best_scale(by_objective: list[Tensor], weights: Weights) -> float:
    return min(torch.logspace(-3, 1.5, 181).tolist(), key=lambda scale: log_loss(by_objective, weights, scale))
