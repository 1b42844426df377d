"""The default reward model: a linear probe on the policy's own middle layers."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from align_mol.config import Reward
from align_mol.core.preferences import Comparisons, fit_linear
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, checked

_FILE = "probe.safetensors"


def version(context: Context, reward: Reward) -> Any:
    return "unit length, with the last token"


def _inputs(features: Tensor, probe: dict[str, Tensor]) -> Tensor:
    """Standardized, then of length 1, so that an unusual reply does not get an extreme score for being unusual.

    A probe from release 0.1 has no `spread`, and reads the first two thirds of the features as they are.
    """
    centred = features[:, : len(probe["mean"])] - probe["mean"]
    return normalize(centred / probe["spread"]) if "spread" in probe else centred


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    """Pairs fix scores only up to a constant, which is set so that the labeled replies average about 0."""
    features, _ = replies.reading
    probe = {"mean": features.mean(0), "spread": features.std(0).clamp_min(1e-6)}
    weight, margins = fit_linear(_inputs(features, probe), pairs)
    save_file(probe | {"weight": weight}, folder / _FILE)
    return HeldOut(pairs, margins)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    probe = load_file(folder / _FILE)
    return lambda replies: checked(_inputs(replies.reading[0], probe) @ probe["weight"], replies, "The probe")
