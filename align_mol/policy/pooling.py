"""From the states at a reply's tokens to a probe's features."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

_REPEATED = 0.2  # the weight of a token that the prompt has too
_OF_PROMPT = 0.3


class Pooling(IntEnum):
    """The equal parts of the features. Stored probes name their columns, so a new part goes last."""

    MEAN = 0
    END_OF_TURN = 1
    LAST_TOKEN = 2
    OWN_MEAN = 3
    OWN_LAST_TOKEN = 4


def pooled(states: Tensor, words: Sequence[int], in_prompt: set[int]) -> Tensor:
    """States [2 + len(words), D] at the prompt's last token, the reply's `words` and an end of turn, to [5 · D].

    Much of a state is the prompt's topic, which says nothing of the reply's quality. The two "own" parts have less of
    it: their mean favours the tokens that the reply brings itself, and both lose some of the prompt's last state.
    """
    states = states.float()
    weights = states.new_tensor([_REPEATED if word in in_prompt else 1.0 for word in words])
    own = weights @ states[1:-1] / weights.sum() if words else states[0]
    topic = _OF_PROMPT * states[0]
    return torch.cat([states[1:].mean(0), states[-1], states[-2], own - topic, states[-2] - topic])
