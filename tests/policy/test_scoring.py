import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from align_mol.policy import lora, scoring
from align_mol.policy.conditioned import ConditionedLora
from align_mol.policy.kernels import has_cpu_bfloat16, prepack
from align_mol.policy.packing import batches
from align_mol.policy.source import ModelSource

CHAT = tiny.chat(max_reply_tokens=12)
SHORT = [CHAT.exchange(tiny.user("a"), ["x", "y"]), CHAT.exchange(tiny.user("b"), ["z", ""])]
LONG = [
    CHAT.exchange(tiny.user("a longer prompt"), ["one", "a reply that is cut off", "three"]),
    CHAT.exchange(tiny.user("a longer one still"), ["four", "five"]),
    *SHORT,
]


def random_adapter(policy):
    adapter = ConditionedLora.create(policy, 2, 3, 1.0, 0)
    for parameter in adapter.b:
        torch.nn.init.normal_(parameter, std=0.1)
    return adapter


def plain(network, exchanges):
    return torch.stack(
        [tiny.plain_log_prob(network, e.prompt_ids, reply.ids) for e in exchanges for reply in e.replies]
    )


@pytest.mark.parametrize("exchanges", [SHORT, LONG, LONG[:1], SHORT[:1] * 2], ids=["short", "long", "one", "twins"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_packed_equals_plain_in_value_and_gradient(architecture, exchanges):
    policy, untouched = tiny.policy(architecture), tiny.model(architecture)
    assert policy.packs == (architecture != "lfm2")
    adapter = random_adapter(policy)
    results = []
    for network, compute in (
        (policy.model, lambda: scoring.log_probs(policy, exchanges)),
        (untouched, lambda: plain(untouched, exchanges)),
    ):
        with lora.applied(network, adapter.factors((0.3, 0.7))):
            values = compute().cpu()
        results.append(
            [values, *torch.autograd.grad(values @ torch.linspace(-1, 1, len(values)), [*adapter.parameters()])]
        )
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def test_long_branches_get_blocks_of_their_own(monkeypatch):
    monkeypatch.setattr("align_mol.policy.packing.BRANCH_TOKENS_PER_BLOCK", 5)
    test_packed_equals_plain_in_value_and_gradient("llama", LONG)


def test_the_self_check_catches_a_model_that_leaks_along_the_row():
    network = tiny.model()
    network.model.embed_tokens.register_forward_hook(lambda _module, _inputs, states: states.cumsum(1))
    assert not tiny.Policy(network).packs


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_reading_is_the_same_alone_batched_and_reordered(architecture):
    policy = tiny.policy(architecture)
    features, log_probs = scoring.read(policy, LONG, CHAT.end_of_turn, with_log_probs=True)
    alone = [scoring.read(policy, [exchange], CHAT.end_of_turn)[0] for exchange in LONG]
    torch.testing.assert_close(features, torch.cat(alone), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        scoring.read(policy, LONG[::-1], CHAT.end_of_turn)[0], torch.cat(alone[::-1]), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(log_probs, plain(tiny.model(architecture), LONG), atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(1, 30)), st.integers(0, 40))
def test_batches_hold_every_item_once_within_the_budget(sizes, budget):
    parts = [sizes[part] for part in batches(sizes, budget)]
    assert [size for part in parts for size in part] == sizes
    assert all(len(part) == 1 or 0 < sum(part) <= budget for part in parts)


@pytest.mark.skipif(not has_cpu_bfloat16(), reason="weights are prepacked only for a CPU with bfloat16 instructions")
def test_prepacked_weights_give_the_same_logits_and_gradients():
    networks = [tiny.model(attention_bias=True).bfloat16().requires_grad_(False) for _ in range(2)]
    prepack(networks[0])
    assert "forward" in vars(networks[0].lm_head)
    results = []
    for network in networks:
        network.model.layers[0].self_attn.v_proj.bias.fill_(0.5)
        weight = network.model.layers[1].input_layernorm.weight.requires_grad_()
        logits = network(torch.arange(40)[None]).logits
        results.append([logits, *torch.autograd.grad(logits[..., 0].sum(), weight)])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


def test_4_bit_weights_give_the_gradients_of_the_numbers_that_they_stand_for(tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    twin = tiny.model(hidden_size=64, intermediate_size=64)
    source = ModelSource.locate(tiny.save(tmp_path, twin))
    policy = tiny.Policy.load(source, tiny.DEVICE, torch.float32, None, four_bit=True)
    adapter = random_adapter(policy)
    for name in adapter.factors((1, 0)):
        weight = policy.model.get_submodule(name).weight
        twin.get_submodule(name).weight.data = dequantize_4bit(weight.data, weight.quant_state).cpu()
    results = []
    for network, compute in (policy.model, lambda: scoring.log_probs(policy, LONG)), (twin, lambda: plain(twin, LONG)):
        with lora.applied(network, adapter.factors((0.3, 0.7))):
            results.append(torch.autograd.grad(compute().sum(), [*adapter.parameters()]))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
