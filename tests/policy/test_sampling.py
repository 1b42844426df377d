import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

from align_mol.config import Sampling
from align_mol.data.tokens import Exchange
from align_mol.policy import lora, scoring
from align_mol.policy.conditioned import ConditionedLora
from align_mol.policy.rollouts import roll_out
from align_mol.policy.sampling import Request, draw, sample


@given(st.integers(0, 1000), st.sampled_from([3, 256, 700]))
def test_evenly_spread_numbers_give_the_softmax(seed, vocabulary):
    logits = 3 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(seed))
    tokens = draw(logits.expand(2000, -1), (torch.arange(2000) + 0.5) / 2000, Sampling(temperature=0.7))
    torch.testing.assert_close(
        tokens.bincount(minlength=vocabulary) / 2000, (logits / 0.7).softmax(0), atol=1e-3, rtol=0
    )


def test_impossible_tokens_are_never_drawn():
    logits = torch.tensor([0, 0.6, 0.3, 0.1, 0]).log().expand(101, -1)
    assert set(draw(logits, torch.linspace(0, 1, 101), Sampling(temperature=1)).tolist()) == {1, 2, 3}
    assert set(draw(logits, torch.linspace(0, 1, 101), Sampling(temperature=1, top_p=0.8)).tolist()) == {1, 2}


def one_by_one(network, chat, prompt_ids, seed, settings):
    """No cache, no batch."""
    ids = []
    for point in np.random.default_rng(seed).random(settings.max_new_tokens):
        chances = (tiny.logits(network, prompt_ids + ids)[0, -1].double() / settings.temperature).softmax(0)
        ids.append(int((chances.cumsum(0) <= point).sum()))
        if ids[-1] in chat.stop_ids:
            break
    return ids


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_batched_sampling_equals_one_by_one(architecture):
    chat, settings = tiny.chat(stop_ids=range(3, 40)), Sampling(max_new_tokens=10)
    prompts = [chat.prompt(tiny.user("q" * length + str(length))) for length in (5, 0, 9, 2, 3, 7, 1)]
    requests = [Request(ids, [10 * row + n for n in range(1 if row == 2 else 3)]) for row, ids in enumerate(prompts)]
    policy, network = tiny.policy(architecture, batch_tokens=20), tiny.model(architecture).requires_grad_(False)
    policy.model.generation_config.repetition_penalty = 5.0
    found = sample(policy, chat, requests, settings)
    expected = [[one_by_one(network, chat, r.prompt_ids, seed, settings) for seed in r.seeds] for r in requests]
    assert [[reply.ids for reply in replies] for replies in found] == expected
    assert {reply.cut for replies in found for reply in replies} == {True, False}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_adapters_side_by_side_give_the_replies_and_the_kl_of_each_alone(architecture):
    chat, settings = tiny.chat(stop_ids=range(3, 40)), Sampling(max_new_tokens=4)
    policy, network = tiny.policy(architecture, batch_tokens=20), tiny.model(architecture).requires_grad_(False)
    updates = [{}]
    for rank, layers in (2, 1.0), (3, 0.5):
        adapter = ConditionedLora.create(policy, 1, rank, layers, rank).requires_grad_(False)
        updates.append({name: (a.cpu(), 0.3 * torch.randn(b.shape)) for name, (a, b) in adapter.factors(()).items()})
    updates[2]["lm_head"] = 0.2 * torch.randn(1, 32), torch.randn(259, 1)
    requests = [Request(chat.prompt(tiny.user(text)), [1, 2], index) for text in ("a", "b") for index in (2, 0, 1)]
    for request, rollout in zip(requests, roll_out(policy, chat, updates, requests, settings), strict=True):
        alone, _ = scoring.read(policy, [Exchange([], request.prompt_ids, rollout.replies)], chat.end_of_turn)
        torch.testing.assert_close(rollout.features, alone, atol=1e-4, rtol=1e-4)
        for seed, reply, kl in zip(request.seeds, *rollout[:2], strict=True):
            tokens = torch.tensor([request.prompt_ids + reply.ids[:-1]])
            with lora.applied(network, updates[request.adapter]):
                assert reply.ids == one_by_one(network, chat, request.prompt_ids, seed, settings)
                tuned = network(tokens).logits
            sides = (Categorical(logits=x[0, -len(reply.ids) :] / 0.8) for x in (tuned, network(tokens).logits))
            assert kl == pytest.approx(float(kl_divergence(*sides).sum()), abs=1e-4, rel=1e-3)
            assert (kl > 1e-3) == (request.adapter > 0)
