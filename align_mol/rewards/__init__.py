"""Reward models. Each kind is a module with `fit`, `load` and `version`, as `base.Kind` sets out."""

from align_mol.config import Reward
from align_mol.rewards import classifier, finetuned, function, probe, rubric
from align_mol.rewards.base import Kind


def kind_of(reward: Reward) -> Kind:
    kinds: dict[str, Kind] = {"probe": probe, "finetune": finetuned, "reward_model": classifier, "function": function}
    return (kinds | {"rubric": rubric})[reward.kind]
