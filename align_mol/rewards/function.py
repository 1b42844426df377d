"""A Python function as a reward model: (prompts, responses) -> numbers."""

from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from align_mol.config import Reward
from align_mol.core.preferences import Comparisons
from align_mol.data.conversations import as_given
from align_mol.data.functions import import_function
from align_mol.errors import AlignMolError
from align_mol.rewards.base import Context, HeldOut, Replies, RewardModel, as_it_is, checked


def version(context: Context, reward: Reward) -> Any:
    """The text of the function's file and of the neighbours that it imports, or a callable's code and closure."""
    if isinstance(reward.function, str):
        file, _, name = reward.function.rpartition(":")
        finder = ModuleFinder([str(Path(file).parent)])
        finder.run_script(file)
        files = (getattr(module, "__file__", None) for module in finder.modules.values())
        return [name, *sorted(Path(file).read_bytes().hex() for file in files if file)]
    from datasets.fingerprint import Hasher, generate_random_fingerprint

    try:
        return Hasher.hash(reward.function)
    except Exception:  # it holds something that cannot be serialized, so nothing shows that it is unchanged
        return generate_random_fingerprint()


def fit(replies: Replies, pairs: Comparisons, reward: Reward, folder: Path) -> HeldOut:
    return as_it_is(load(replies.context, reward, folder), replies, pairs, reward)


def load(context: Context, reward: Reward, folder: Path) -> RewardModel:
    function = import_function(reward.function)
    name = f"The reward function {getattr(function, '__name__', type(function).__name__)}"

    def score(replies: Replies) -> Tensor:
        texts = replies.texts()
        try:
            values = [float(value) for value in function([as_given(p) for p, _ in texts], [r for _, r in texts])]
        except Exception as error:
            raise AlignMolError(f"{name} must return a number for each response, but: {error!r}") from error
        if len(values) != len(texts):
            raise AlignMolError(f"{name} returned {len(values)} numbers for {len(texts)} responses.")
        return checked(torch.tensor(values, dtype=torch.float64), replies, name)

    return score
