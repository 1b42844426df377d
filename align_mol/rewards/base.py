"""What the kinds of reward model have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from align_mol.config import Config, Reward
from align_mol.core.preferences import Comparisons
from align_mol.data.conversations import Messages
from align_mol.data.pairs import AnyPair
from align_mol.data.tokens import Chat, Exchange
from align_mol.errors import AlignMolError
from align_mol.policy import scoring
from align_mol.policy.model import Policy
from align_mol.policy.source import ModelSource
from align_mol.processes import Processes
from align_mol.storage import atomic, fingerprint
from align_mol.terminal import progress

_PIECE = 256  # prompts


class Context(Protocol):
    """What a reward model may use of the run."""

    config: Config
    device: torch.device
    dtype: torch.dtype
    processes: Processes

    @property
    def source(self) -> ModelSource: ...
    @property
    def chat(self) -> Chat: ...
    @property
    def policy(self) -> Policy: ...
    def language_model(self, source: ModelSource) -> Policy: ...


@dataclass
class Replies:
    """Replies to score. The policy reads them at most once, however many probes ask for its features."""

    context: Context
    exchanges: Sequence[Exchange]
    with_log_probs: bool = field(default=False, kw_only=True)
    features: Tensor | None = field(default=None, kw_only=True)  # if the policy has read them already
    unfinished: Path | None = field(default=None, kw_only=True)  # where long work on them is kept as it goes
    other_features: dict[ModelSource, Tensor] = field(default_factory=dict, init=False)  # by a probe's backbone

    @cached_property
    def reading(self) -> tuple[Tensor, Tensor]:
        """Features and, if `with_log_probs`, base log-probabilities."""
        if self.features is not None:
            return self.features, torch.empty(0)
        policy, end_of_turn = self.context.policy, self.context.chat.end_of_turn
        with progress("Reading replies", len(self.exchanges)) as advance:
            return scoring.read(policy, self.exchanges, end_of_turn, self.with_log_probs, advance)

    def piecewise(self, compute: Callable[["Replies"], Tensor]) -> Tensor:
        """compute(self), in pieces that the processes share and that an interruption does not lose."""
        if self.unfinished is None or len(self.exchanges) <= _PIECE:
            return compute(self)
        starts = range(0, len(self.exchanges), _PIECE)
        files = {start: self.unfinished / f"from-{start}.safetensors" for start in starts}
        missing = self.context.processes.share(start for start, file in files.items() if not file.exists())
        with progress("Reading the labeled replies", len(missing)) as advance:
            for start in missing:
                values = compute(Replies(self.context, self.exchanges[start : start + _PIECE]))
                with atomic(files[start]) as draft:
                    save_file({"values": values}, draft)
                advance(1)
        self.context.processes.wait()
        return torch.cat([load_file(file)["values"] for file in files.values()])

    def texts(self) -> list[tuple[Messages, str]]:
        return [(exchange.messages, reply.text) for exchange in self.exchanges for reply in exchange.replies]


RewardModel = Callable[[Replies], Tensor]  # one score a reply, in the model's own units and direction


class HeldOut(NamedTuple):
    """How a reward model ranks labeled pairs that it was not fitted on."""

    pairs: Comparisons
    margins: Tensor  # [settings, L], a row for each setting that fitting chose among; positive favours the first


class Kind(Protocol):
    def version(self, context: Context, reward: Reward) -> Any:
        """What the scores depend on, besides the labels and the policy."""

    def fit(self, replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
        """Learn from labeled pairs, and write into `folder` what `load` needs."""

    def load(self, context: Context, reward: Reward, folder: Path) -> RewardModel: ...


def checked(scores: Tensor, replies: Replies, name: str) -> Tensor:
    if not scores.isfinite().all():
        index = int((~scores.isfinite()).nonzero()[0])
        raise AlignMolError(f"{name} gave {float(scores[index])} for the reply {replies.texts()[index][1][:80]!r}.")
    return scores.double()


def comparisons(context: Context, pairs: Sequence[AnyPair]) -> tuple[Replies, Comparisons]:
    """The distinct replies in labeled pairs, cut as the pool's are, and the pairs as indices into them."""
    sides = [side for pair in pairs for side in ((pair.prompt, pair.first), (pair.second_prompt, pair.second))]
    keys = [(fingerprint(prompt), text) for prompt, text in sides]
    prompts: dict[str, tuple[Messages, dict[str, None]]] = {}
    for (key, text), (prompt, _) in zip(keys, sides, strict=True):
        prompts.setdefault(key, (prompt, {}))[1][text] = None
    distinct = [(key, text) for key, (_, texts) in prompts.items() for text in texts]
    index = {reply: number for number, reply in enumerate(distinct)}
    groups = sorted({pair.group for pair in pairs}, key=lambda text: fingerprint(context.config.seed, text))
    group = {text: number for number, text in enumerate(groups)}
    replies = Replies(context, [context.chat.exchange(messages, list(texts)) for messages, texts in prompts.values()])
    first, second = torch.tensor([index[key] for key in keys]).view(-1, 2).T
    target = torch.tensor([pair.target for pair in pairs])
    return replies, Comparisons(first, second, target, torch.tensor([group[pair.group] for pair in pairs]))


def as_it_is(model: RewardModel, replies: Replies, pairs: Comparisons, reward: Reward) -> HeldOut:
    """For a model that learns nothing from these pairs, all of them are held out."""
    return HeldOut(pairs, reward.direction * pairs.margins(replies.piecewise(model))[None])
