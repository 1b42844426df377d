"""The default reward model: a linear probe on the middle layers of the policy, or of another language model."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from align_mol.config import Reward
from align_mol.core.preferences import Comparisons, fit_linear
from align_mol.policy import scoring
from align_mol.policy.source import ModelSource
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, checked
from align_mol.terminal import progress

_FILE = "probe.safetensors"
_ROOM = 4  # times the median labeled reply


def version(context: Context, reward: Reward) -> Any:
    design = "the last token, where replies have room to end"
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
    """A probe with a `spread` reads standardized features of length 1, so that no odd reply gets an extreme score."""
    centred = features[:, : len(probe["mean"])] - probe["mean"]
    return normalize(centred / probe["spread"]) if "spread" in probe else centred


def _replies_have_room(replies: Replies) -> bool:
    lengths = [len(reply.ids) for exchange in replies.exchanges for reply in exchange.replies]
    return replies.context.config.sampling.max_new_tokens >= _ROOM * median(lengths)


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    """Pairs fix scores only up to a constant, which is set so that the labeled replies average about 0.

    The last token sums up a whole reply, but is any word at all in a cut one. So where the pool's replies are likely to
    be cut, the probe leaves out that last third of the features.
    """
    features = replies.piecewise(_reader(replies.context, reward))
    if not (whole := _replies_have_room(replies)):
        features = features[:, : 2 * features.shape[1] // 3]
    mean, spread = features.mean(0), features.std(0).clamp_min(1e-6)
    standardized = (features - mean) / spread
    weight, margins = fit_linear(normalize(standardized) if whole else standardized, pairs)
    probe = {"spread": spread, "weight": weight} if whole else {"weight": weight / spread}
    save_file(probe | {"mean": mean}, folder / _FILE)
    return HeldOut(pairs, margins)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    probe, read = load_file(folder / _FILE), _reader(context, reward)
    return lambda replies: checked(_inputs(read(replies), probe) @ probe["weight"], replies, "The probe")
