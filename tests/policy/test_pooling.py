import pytest
import tiny
import torch

from align_mol.data.tokens import Exchange, Reply
from align_mol.policy import scoring
from align_mol.policy.pooling import Pooling, pooled


def test_each_part_against_numbers_worked_out_by_hand():
    found = pooled(torch.tensor([[10.0], [1.0], [7.0], [16.0]]), words=[5, 6], in_prompt={6, 9})
    expected = {
        "MEAN": 24 / 3,
        "END_OF_TURN": 16,
        "LAST_TOKEN": 7,
        "OWN_MEAN": (1 + 1.4) / 1.2 - 3,
        "OWN_LAST_TOKEN": 7 - 3,
    }
    assert {part.name: float(found[part]) for part in Pooling} == pytest.approx(expected)


def test_an_empty_reply_is_read_at_the_end_of_its_prompt():
    assert pooled(torch.tensor([[10.0], [4.0]]), [], {6}).tolist() == pytest.approx([4, 4, 10, 7, 7])


def test_a_reply_is_compared_with_its_own_prompt():
    """The two prompts of one batch each have one of the reply's words, and a cut reply has no end of turn to drop."""
    policy, end = tiny.policy("llama"), 2
    replies = [Reply("", [20, 30, end], False), Reply("", [20, 30], True)]
    exchanges = [Exchange([], [5, word, 7], replies) for word in (20, 30)]
    found = scoring.read(policy, exchanges, end)[0].view(2, 2, len(Pooling), -1)[:, :, Pooling.OWN_MEAN]
    for own, word, weights in zip(found, (20, 30), ([0.2, 1.0], [1.0, 0.2]), strict=True):
        states = tiny.model("llama")(torch.tensor([[5, word, 7, 20, 30]]), output_hidden_states=True).hidden_states[1][
            0
        ]
        expected = torch.tensor(weights) @ states[3:] / 1.2 - 0.3 * states[2]
        torch.testing.assert_close(own, expected.expand(2, -1), atol=1e-4, rtol=1e-4)
