"""The default reward model: a probe on the middle layers of the policy, or of another language model."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from align_mol.config import Reward
from align_mol.core.kernel import landmarks_and_basis, similarity
from align_mol.core.preferences import Comparisons, fit_linear
from align_mol.policy import scoring
from align_mol.policy.pooling import Pooling
from align_mol.policy.source import ModelSource
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, checked
from align_mol.terminal import progress

_FILE = "probe.safetensors"
_ROOM = 4  # times the median labeled reply
_KERNEL_PENALTY = 0.1  # choosing it on a few hundred labels costs more in noise than it gains


def version(context: Context, reward: Reward) -> Any:
    design = "the mean, and the last token where replies have room to end"
    return [design, ModelSource.locate(reward.backbone).version] if reward.backbone else design


def _reader(context: Context, reward: Reward) -> Callable[[Replies], Tensor]:
    """From replies to their features. A backbone renders the text itself, and reads it once for all its probes."""
    if reward.backbone is None:
        return lambda replies: replies.reading[0]
    source, config = ModelSource.locate(reward.backbone), context.config
    chat = source.chat(config.max_prompt_tokens, 2 * config.sampling.max_new_tokens)  # its tokens may be smaller

    def read(replies: Replies) -> Tensor:
        if source not in replies.other_features:
            exchanges = [chat.exchange(e.messages, [reply.text for reply in e.replies]) for e in replies.exchanges]
            with progress("Reading replies", len(exchanges)) as advance:
                found = scoring.read(context.language_model(source), exchanges, chat.end_of_turn, advance=advance)
            replies.other_features[source] = found[0]
        return replies.other_features[source]

    return read


def _inputs(features: Tensor, probe: dict[str, Tensor]) -> Tensor:
    """A probe with a `spread` reads standardized features of length 1, so that no odd reply gets an extreme score.

    If its `columns` have rows, each row is a part with a length of its own.
    """
    centred = features[:, probe.get("columns", slice(len(probe["mean"])))] - probe["mean"]
    return normalize(centred / probe["spread"], dim=-1) if "spread" in probe else centred


def _scores(features: Tensor, probe: dict[str, Tensor]) -> Tensor:
    if "landmarks" in probe:
        return similarity(_inputs(features, probe), probe["landmarks"]) @ probe["weight"] - probe["offset"]
    return _inputs(features, probe) @ probe["weight"]


def _replies_have_room(replies: Replies) -> bool:
    lengths = [len(reply.ids) for exchange in replies.exchanges for reply in exchange.replies]
    return replies.context.config.sampling.max_new_tokens >= _ROOM * median(lengths)


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    """The labeled replies' scores average about 0.

    The state at its end sums up a whole reply, but in a cut one it is mostly noise. So where the pool's replies are
    likely to be cut, the probe reads only the mean over the reply.
    """
    features = replies.piecewise(_reader(replies.context, reward))
    parts, count = torch.arange(features.shape[1]).view(len(Pooling), -1), 2 if _replies_have_room(replies) else 1
    if pairs.yes_no is None:  # the "own" parts gained nothing here
        method, columns = _fit_to_pairs, parts[[Pooling.MEAN, Pooling.LAST_TOKEN]][:count].flatten()
    else:
        method, columns = _fit_to_yes_no, parts[[Pooling.OWN_MEAN, Pooling.OWN_LAST_TOKEN]][:count]
    spread, mean = torch.std_mean(features[:, columns], 0)
    probe = {"columns": columns, "mean": mean, "spread": spread.clamp_min(1e-6)}
    fitted, margins = method(_inputs(features, probe), pairs)
    save_file(probe | fitted, folder / _FILE)
    return HeldOut(pairs, margins)


def _fit_to_pairs(points: Tensor, pairs: Comparisons) -> tuple[dict[str, Tensor], Tensor]:
    weight, margins = fit_linear(points, pairs)
    return {"weight": weight}, margins


def _fit_to_yes_no(points: Tensor, pairs: Comparisons) -> tuple[dict[str, Tensor], Tensor]:
    """The score is the log-odds of a yes, where yes and no are as common as each other."""
    landmarks, basis = landmarks_and_basis(points)
    curved = similarity(points, landmarks) @ basis
    weight, margins = fit_linear(curved, pairs, [_KERNEL_PENALTY])
    offset = (curved @ weight)[torch.cat([pairs.first, pairs.second])].mean()
    return {"landmarks": landmarks, "weight": basis @ weight, "offset": offset}, margins


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    probe, read = load_file(folder / _FILE), _reader(context, reward)
    return lambda replies: checked(_scores(read(replies), probe), replies, "The probe")
